"""Seeds derived from other seeds. Stored checkpoints depend on these values."""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np


def derive(*parts: int | str) -> int:
    """Hash `parts` to a 63-bit seed, so that neighbouring inputs share nothing."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(blake2b(text, digest_size=8).digest(), "little") >> 1


def derive_each(key: int, positions: Iterable[int], *parts: str) -> list[int]:
    """`derive(key, position, *parts)` for each position."""
    form = f"{key}/%d/".encode() + "/".join(parts).encode().replace(b"%", b"%%")
    digests = [blake2b(form % position, digest_size=8).digest() for position in positions]
    return (np.frombuffer(b"".join(digests), "<u8") >> np.uint64(1)).tolist()  # type: ignore[no-any-return]
