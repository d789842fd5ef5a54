"""The files that a job leaves: its result, the record of that result, and its latents."""
