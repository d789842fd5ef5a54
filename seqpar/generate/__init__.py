"""`seqpar generate`. Only `run`, `loading` and `weights` import diffusers, so a bad request is refused quickly."""
