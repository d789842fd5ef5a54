"""Fused operators other than attention. Each runs a Triton kernel where it can, and plain torch elsewhere."""
