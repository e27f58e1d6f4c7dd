# With model.random_weights=true this needs no download. The real weights are gated.
path: meta-llama/Llama-3.1-8B-Instruct
