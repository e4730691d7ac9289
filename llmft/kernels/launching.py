"""What the host works out for each launch. Triton's own functions for these take ten times as long."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
