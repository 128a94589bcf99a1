"""The limits of a GPU that planners size their launches by."""

import functools
from typing import NamedTuple

import cupy

WARP_SIZE = 32


class DeviceProperties(NamedTuple):
    arch: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes_per_block: int  # the most that a kernel can opt in to
    shared_bytes_per_multiprocessor: int


def get_device_properties() -> DeviceProperties:
    return _query_properties(_get_current_device())


def _get_current_device() -> int:
    return cupy.cuda.runtime.getDevice()


@functools.cache
def _query_properties(device_id: int) -> DeviceProperties:
    device = cupy.cuda.Device(device_id)
    limits = device.attributes
    return DeviceProperties(
        int(device.compute_capability),
        limits["MultiProcessorCount"],
        limits["MaxSharedMemoryPerBlockOptin"],
        limits["MaxSharedMemoryPerMultiprocessor"],
    )


def make_grid(block_count: int) -> tuple[int]:
    if block_count >= 2**31:
        raise ValueError(f"grid too large: the operands need {block_count} blocks, over 2**31 - 1")
    return (block_count,)
