"""What metrics.json says beyond the stored scores: intervals by patient, operating points and subgroups.

All of it is worked out from stored results, and is itself none. So any finished run gets it with no step
computed again.
"""
