"""A whole stack of residual blocks in one kernel each way. `run.py` is where to start."""
