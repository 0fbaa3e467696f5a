"""The parts of the executor: it makes one step's results, streams several steps, and reuses earlier rows."""
