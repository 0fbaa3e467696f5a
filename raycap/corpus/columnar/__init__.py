"""A corpus's IDs, labels and files in Arrow, behind the interfaces of lists and dicts."""
