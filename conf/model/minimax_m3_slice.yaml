# For timing on one GPU: three dense layers, and three with sparse attention and all 128 experts.
path: MiniMaxAI/MiniMax-M3
random_weights: true
layers: 6
quantization: mxfp8
