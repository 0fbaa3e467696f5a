"""What a dry run can tell from the models' configs: their kinds, and the memory and disk of each step."""
