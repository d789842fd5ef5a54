"""`seqpar generate`: requests that are all known before the model loads."""
