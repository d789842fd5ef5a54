"""Follow a model's tokens: tensors show their whole shape, and hold only this rank's part.

An operation known to treat tokens apart runs on that part. Any other gathers first, so it costs time, not correctness.
"""
