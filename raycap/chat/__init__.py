"""Language and image-text models that answer a prompt, here or behind an endpoint."""
