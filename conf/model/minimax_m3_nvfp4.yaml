# NVFP4 experts beside MXFP8 linear layers.
path: nvidia/MiniMax-M3-NVFP4
