"""Sweeps that change only how stored scores are combined, and so store nothing for a configuration."""
