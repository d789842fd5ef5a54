"""The geometry of patterns: which scores count in a block, and the kernel calls that cover them."""
