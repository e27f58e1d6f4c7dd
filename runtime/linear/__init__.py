"""Linear layers, and the GEMM that each runs on."""
