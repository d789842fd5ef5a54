"""The ranks that run the engine: spawned by seqpar, or started by torchrun."""
