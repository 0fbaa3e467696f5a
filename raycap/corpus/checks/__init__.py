"""Finds the faults of a corpus or a submission file, for `raycap check`."""
