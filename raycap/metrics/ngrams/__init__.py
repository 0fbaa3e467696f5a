"""Caption metrics on runs of up to four words."""
