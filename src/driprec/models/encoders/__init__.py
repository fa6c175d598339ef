"""Training of per-domain item embeddings."""
