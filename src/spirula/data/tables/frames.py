"""Polars, which is imported only once a table is long enough to repay that."""

import signal

import polars as pl

__all__ = ["pl"]

# Polars hooks Ctrl-C as it loads, in a way that would leave a read from a quiet pipe waiting.
if hasattr(signal, "siginterrupt"):
    signal.siginterrupt(signal.SIGINT, True)
