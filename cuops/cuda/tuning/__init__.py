"""Every tuning constant of the CUDA kernels, one module per kernel family.

Planners read a constant when they make a plan, so a change takes effect after `clear_plans()`.
Each module's `SWEEP` lists the values that `python -m benchmarks sweep` tries. The values come
from counts and reasoning, so a time in a comment is an estimate.
"""
