"""Image embeddings, and what is looked up with them."""
