"""The ranks that run the engine: processes that seqpar starts, or the one that it is called in."""
