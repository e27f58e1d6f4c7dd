"""The W8A8 GEMM: FP8 inputs times FP8 weights, for linear layers and for experts."""
