"""Checks that run before each call of a model: that the ranks agree, and whether the model has been modified."""
