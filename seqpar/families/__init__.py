"""Families of models. `base.py` defines what generation needs of one, and `registry.py` finds a checkpoint's."""
