"""vLLM as the peer of `bench engine`."""
