"""Inputs that the top-k tests share."""

import numpy as np


def make_segment_lengths(kind, items):
    rng = np.random.default_rng(0)
    if kind == "power law":
        return (rng.pareto(1.1, items // 32) * 4).astype(int) + 1
    lengths = rng.geometric(1 / 9, items // 9)
    if kind == "one giant":
        return np.insert(lengths[::2], 7, items // 2)
    return lengths * (rng.random(len(lengths)) < 0.2) if kind == "mostly empty" else lengths
