"""Tests that run inside a process on the GPUs. The files one folder up start them, with the `run_inside` fixture.

Starting Python and importing torch costs far more than a test, so each launch runs a whole file. The names do not
start with `test_`, which keeps the outer pytest from collecting them.
"""
