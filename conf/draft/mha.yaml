# The bundled EAGLE3 head for SmolLM2-135M-Instruct, with 9 KV heads.
name: mha
path: null
layer_ids: null
