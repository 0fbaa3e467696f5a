"""Steps that rewrite or choose captions, or have a chat model write them."""
