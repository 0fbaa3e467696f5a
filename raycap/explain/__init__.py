"""From the terms of a caption to regions of its image."""
