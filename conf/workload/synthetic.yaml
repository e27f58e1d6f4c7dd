# Random token ids of set lengths. Stop tokens are ignored, and no tokenizer is needed.
name: synthetic
path: null
