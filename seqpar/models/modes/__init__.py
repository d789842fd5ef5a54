"""The three ways to run a wrapped model: by a plan, by following its tokens, or attention-only."""
