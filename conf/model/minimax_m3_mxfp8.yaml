path: MiniMaxAI/MiniMax-M3-MXFP8
