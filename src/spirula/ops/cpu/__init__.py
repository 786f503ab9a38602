"""CPU kernels. Each file holds one op: its loops first, then the tensor-level entry points."""
