"""The dense and the grouped GEMM: references, legal tiles, tile tables, launchers and device code."""
