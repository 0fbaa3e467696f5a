"""Runs stages, for a job, `predict`, `load`, `serve` and a sweep's trials alike.

`fuse` chooses the steps that run together, and `stages` chains them. `worker` reads, computes and writes
at once, `todo` lists what it is given, and `runner` decides where it runs.
"""
