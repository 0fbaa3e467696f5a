"""transformers' image-text-to-text models as captioners: those that chat, and plain BLIP."""
