"""Results on any fsspec file system."""
