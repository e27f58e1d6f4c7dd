# With model.random_weights=true this needs no download.
path: Qwen/Qwen3-30B-A3B
