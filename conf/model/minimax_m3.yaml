# Its weights take 852 GB. With model.random_weights=true it needs no download, and may be quantised.
path: MiniMaxAI/MiniMax-M3
