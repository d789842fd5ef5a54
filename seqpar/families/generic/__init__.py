"""Load, check and run any diffusers image or video pipeline. A `Family` adds only what it knows beyond that."""
