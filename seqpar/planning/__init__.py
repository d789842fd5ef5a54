"""The planner: what a request costs in memory, traffic and time on each mesh, and what must be where for it to fit."""
