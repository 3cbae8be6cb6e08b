"""Seeds derived from other seeds. Stored checkpoints depend on these values."""

from hashlib import blake2b


def derive(*parts: int | str) -> int:
    """Hash `parts` to a 63-bit seed, so that neighbouring inputs share nothing."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(blake2b(text, digest_size=8).digest(), "little") >> 1
