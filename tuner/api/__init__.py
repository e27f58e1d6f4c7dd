"""The Python API, which the package `servetune` hands out."""
