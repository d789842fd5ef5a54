"""Generate video and images. `prepare.py` checks the options and the requests, and each rank's `Engine` runs the jobs.

The checks import diffusers only when they reach the weights, so most mistakes are refused quickly.
"""
