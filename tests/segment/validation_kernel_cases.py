import numpy as np

from cuops import Segments


def case_validate_sorted_ids(copy_to_device, override_tuning):
    ids = np.arange(601, dtype="int16") // 7 * 2
    assert Segments.from_ids(copy_to_device(ids), 171).ids.tolist() == ids.tolist()


def case_clamp_offsets(copy_to_device, override_tuning):
    offsets = np.arange(601) - np.arange(601) % 300 * 2
    segments = Segments.from_offsets(copy_to_device(offsets), mode="drop", num_rows=500)
    assert segments.offsets.tolist() == [0] * 300 + [300] * 300 + [500]
