"""Writes a finished run's models in the formats of other libraries, as a folder that stands alone."""
