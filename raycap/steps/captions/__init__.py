"""Steps that train a captioner, and write captions with it."""
