"""The options and output that several commands share."""
