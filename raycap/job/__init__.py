"""Runs a job: its graph, fingerprints, plan and executor. It knows no concrete step."""
