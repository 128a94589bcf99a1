"""Planners that run each primitive with the kernels in `cuda_src`."""
