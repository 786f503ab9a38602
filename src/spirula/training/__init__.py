"""One runner for every job."""
