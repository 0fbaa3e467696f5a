"""A finished run in memory, which predicts without Ray or a store."""
