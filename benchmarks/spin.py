"""The pure-Python sample. This module imports nothing, so a sub-interpreter can load it."""


def spin(turns: int, index: int) -> tuple[int, int]:
    total = 0
    for turn in range(turns):
        # A large constant would be one object whose reference count free threads fight over.
        total = (total + turn * turn) % 251
    return total, index
