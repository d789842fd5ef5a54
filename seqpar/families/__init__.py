"""What generation knows about models. `base.py` defines a `Family`, and `registry.py` finds a checkpoint's."""
