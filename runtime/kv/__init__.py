"""The KV cache, and the tables that say where each request's tokens are."""
