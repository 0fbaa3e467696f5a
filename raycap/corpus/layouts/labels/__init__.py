"""Where a corpus keeps its labels and reports."""
