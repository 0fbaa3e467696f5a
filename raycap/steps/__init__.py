"""One file for each kind of step: its typed settings, and the glue from a method to the engine.

`core` is what all steps are built on. The other folders each hold a family. Their files import torch and Ray
only inside functions, so that reading a job needs neither.
"""
