# The bundled EAGLE3 head for SmolLM2-135M-Instruct, with 3 KV heads.
name: gqa
path: null
layer_ids: null
