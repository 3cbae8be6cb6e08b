"""One vocabulary for the four kinds of random generator."""

import base64
import random
import zlib
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

Kind = Literal["python", "numpy", "rng", "torch"]
"""`random.Random`, `numpy.random.RandomState`, `numpy.random.Generator`, `torch.Generator`."""

KINDS: dict[type, Kind] = {
    random.Random: "python",
    np.random.RandomState: "numpy",
    np.random.Generator: "rng",
    torch.Generator: "torch",
}

GLOBALS: dict[Kind, Any] = {
    "python": random._inst,
    "numpy": np.random.mtrand._rand,
    "torch": torch.default_generator,
}


_seed_twister: Any = random.Random.__mro__[1].seed  # type: ignore[attr-defined]
_BITS = 2**128 - 1
_PCG_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


def is_global(generator: Any) -> bool:
    return any(generator is shared for shared in GLOBALS.values())


def create(kind: Kind, seed: Any) -> Any:
    """`seed` is an int or, for numpy's kinds, a seed sequence."""
    if kind == "python":
        return random.Random(seed)
    if kind == "torch":
        return torch.Generator().manual_seed(seed)
    bits = np.random.PCG64(seed)  # a twentieth of the cost of seeding the legacy Mersenne Twister
    return np.random.RandomState(bits) if kind == "numpy" else np.random.Generator(bits)


def reseed(generator: Any, kind: Kind, seed: Any) -> None:
    """Make `generator`, which `create` made, what `create(kind, seed)` would give.

    For numpy, `seed` is what `pcg_state` gives.
    """
    if kind == "python":
        _seed_twister(generator, seed)
        generator.gauss_next = None
    elif kind == "torch":
        generator.manual_seed(seed)
    else:
        generator.set_state(seed)


def pcg_state(words: Sequence[int]) -> dict[str, Any]:
    """The state of a new `RandomState`, from the four words that a seed sequence gives `PCG64`."""
    step = ((words[2] << 64 | words[3]) << 1 | 1) & _BITS
    start = ((step + (words[0] << 64 | words[1])) * _PCG_MULTIPLIER + step) & _BITS
    state = {"state": start, "inc": step}
    return {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}


def dump(generator: Any) -> Any:
    """Return the state of `generator` as a value that JSON keeps and `==` compares."""
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return [version, _to_json(np.array(words, "<u4")), gauss]
    if isinstance(generator, torch.Generator):
        return _pack(generator.get_state().numpy().tobytes())
    if isinstance(generator, np.random.RandomState):
        return _to_json(generator.get_state(legacy=False))
    return _to_json(generator.bit_generator.state)


def load(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(_from_json(state[1]).tolist()), state[2]))
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(_unpack(state)), dtype=torch.uint8))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(_from_json(state))
    else:
        generator.bit_generator.state = _from_json(state)


def revive(kind: Kind, state: Any) -> Any:
    """Make a generator that goes on from `state`."""
    if kind in ("python", "torch"):
        generator = create(kind, 0)
    else:
        bits = getattr(np.random, state["bit_generator"])(0)
        generator = np.random.RandomState(bits) if kind == "numpy" else np.random.Generator(bits)
    load(generator, state)
    return generator


def _pack(raw: bytes) -> str:
    return base64.b64encode(zlib.compress(raw, 1)).decode()


def _unpack(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def _to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [value.dtype.str, base64.b64encode(value.tobytes()).decode()]
    if isinstance(value, dict):
        return {key: _to_json(part) for key, part in value.items()}
    return value


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return np.frombuffer(base64.b64decode(value[1]), value[0])
    if isinstance(value, dict):
        return {key: _from_json(part) for key, part in value.items()}
    return value
