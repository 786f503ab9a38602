"""What each op means, in plain torch. This runs on any device and under any transform.

`lengths` is (batch,) or None, and `reset` is a boolean (batch, time) or None.
"""
