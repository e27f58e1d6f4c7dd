"""The MXFP8 GEMM for Hopper, in Gluon. docs/architecture.md explains the design."""
