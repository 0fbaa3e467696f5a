"""One file for each command. Each imports its work when called, so that `--help` is instant."""
