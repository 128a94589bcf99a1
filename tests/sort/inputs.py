"""Inputs that the sort tests share."""

import numpy as np


def make_segment_lengths(kind, row_count=60_000):
    rng = np.random.default_rng(2)
    lengths = {
        "short": rng.geometric(1 / 9, row_count // 9),
        "power law": np.minimum(rng.zipf(1.7, row_count), row_count // 4),
        "one giant": np.insert(rng.geometric(1 / 9, row_count // 20), 100, row_count // 2),
        "mostly empty": rng.geometric(1 / 300, row_count) * (rng.random(row_count) < 0.002),
    }[kind]
    return lengths[np.cumsum(lengths) <= row_count]
