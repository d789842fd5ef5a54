"""Old import paths that the examples once used, kept so that programs copied from them still run."""
