"""Integer division and powers of two."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_down_to_power_of_two(n: int) -> int:
    """The largest power of two that is at most `n`, or else 1."""
    return 1 << (max(n, 1).bit_length() - 1)


def round_up_to_power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def compute_log2(n: int) -> int:
    """The base-2 logarithm of a positive `n`, rounded down."""
    return n.bit_length() - 1
