"""One file for each job: its batches, loss and figures. `options.py` has their settings."""
