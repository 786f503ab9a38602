"""A graph as loops with fixed sizes. LLVM compiles them for streams, or they are printed as C."""
