"""The pure-Python sample. This module imports nothing, so a sub-interpreter can load it."""


def spin(turns: int, index: int) -> tuple[int, int]:
    total = 0
    for turn in range(turns):
        total = (total + turn * turn) % 1_000_003
    return total, index
