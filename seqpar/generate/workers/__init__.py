"""The ranks that run the engine: processes that seqpar starts, the one that it is called in, or those on Ray."""
