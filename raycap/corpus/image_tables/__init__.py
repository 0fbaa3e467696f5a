"""Tables whose rows bring their own images: tar shards, saved data sets, lists of paths, tables in memory."""
