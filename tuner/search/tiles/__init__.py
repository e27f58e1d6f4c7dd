"""The search over GEMM tiles."""
