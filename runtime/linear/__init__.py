"""Linear layers and embeddings, sharded among ranks."""
