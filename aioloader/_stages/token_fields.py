"""Takes the per-token fields out of a sample, and joins them into the blocks that `Pack` gives.

Tokens are kept in the standard library's arrays, since each numpy call would let go of the GIL.
"""

import contextlib
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from aioloader._util.errors import warn

Example = list["array[Any]"]
"""One array for each field, all of one length. The first holds the `"input_ids"`."""

_CODES = {bool: "b", int: "q", float: "f"}
_TENSOR_TYPES = {"b": torch.bool, "q": torch.int64, "f": torch.float32}
_NUMPY_KINDS = {"b": "b", "q": "biu", "f": "biuf"}
_CONTENTS = {"b": "booleans", "q": "integers", "f": "numbers"}


def checked_pad(pad: Any) -> dict[str, bool | int | float]:
    """A copy of `Pack`'s `pad`, with Python's own numbers as values."""
    if not isinstance(pad, Mapping) or not all(isinstance(name, str) for name in pad):
        raise TypeError(
            "Pack's pad must give a value for each field by name, as in "
            f'pad={{"input_ids": eos_token_id, "labels": -100}}, not {pad!r:.100}'
        )
    if "position_ids" in pad:
        raise ValueError('Pack makes "position_ids" itself; leave it out of pad=')
    if "attention_mask" in pad:
        raise ValueError(
            'with an "attention_mask", a model lets the examples of a block attend to each other, '
            'and ignores the "position_ids" that keep them apart; leave it out of pad='
        )
    values = {name: v.item() if isinstance(v, np.generic) else v for name, v in pad.items()}
    for name, value in values.items():
        if type(value) not in ((int,) if name == "input_ids" else _CODES):
            wanted = "a token id" if name == "input_ids" else "a number"
            hint = "; this tokeniser may have no pad token, so use its end-of-text token"
            raise TypeError(
                f"Pack's pad value for {name!r} must be {wanted}, not {value!r:.100}"
                + hint * (value is None)
            )
        if type(value) is int and not -(1 << 63) <= value < 1 << 63:
            raise ValueError(f"Pack's pad value for {name!r} does not fit in an int64")
    return values


class TokenFields:
    """The type of a field's pad value gives the type of its tensors: int64, float32 or bool."""

    def __init__(self, length: int, pad: Mapping[str, Any]) -> None:
        self.length = length
        self._fills = {
            name: array(_CODES[type(value)], [value])
            for name, value in {"input_ids": 0, **pad}.items()
        }
        self._positions = array("q", np.arange(length, dtype=np.int64).tobytes())
        self._labels = list(self._fills).index("labels") if "labels" in pad else None
        self._warns_of_labels = self._labels is None
        self.token_bytes = sum(fill.itemsize for fill in self._fills.values())
        self.block_bytes = (self.token_bytes + self._positions.itemsize) * length

    def read(self, sample: Any) -> Example:
        """Copies of the fields, since the sample's own memory may be used again."""
        if not isinstance(sample, dict | Mapping):
            sample = {"input_ids": sample}
        elif self._warns_of_labels and "labels" in sample:
            self._warns_of_labels = False
            warn('Pack leaves out the samples\' "labels". To keep them, give pad={"labels": -100}')
        example = []
        for name, fill in self._fills.items():
            if name not in sample:
                raise TypeError(f'Pack needs "{name}" in a dict, and this one has {list(sample)}')
            example.append(values := _array_of(sample[name], name, fill.typecode))
            if len(values) != len(example[0]):
                raise TypeError(
                    f'Pack needs one entry of "{name}" for each token, and this sample has '
                    f'{len(values)} for {len(example[0])} "input_ids"'
                )
        if self._labels is not None and example[0]:
            # A model predicts this label from the token before it, which is another example's.
            example[self._labels][0] = self._fills["labels"][0]
        return example

    def block(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        """Join `examples` and pad the rest. The padding has positions of its own, from 0."""
        lengths = [len(example[0]) for example in examples]
        spare = self.length - sum(lengths)
        block = {
            name: _joined([*(example[number] for example in examples), fill * spare])
            for number, (name, fill) in enumerate(self._fills.items())
        }
        block["position_ids"] = _joined([self._positions[:count] for count in (*lengths, spare)])
        return block


def _joined(parts: list["array[Any]"]) -> torch.Tensor:
    return torch.frombuffer(bytearray().join(parts), dtype=_TENSOR_TYPES[parts[0].typecode])


def _array_of(values: Any, name: str, code: str) -> "array[Any]":
    if isinstance(values, list | array) and code != "b":
        with contextlib.suppress(TypeError, OverflowError):  # The checks below say what is wrong.
            return array(code, values)
    if isinstance(values, str):
        raise TypeError("Pack needs token ids and was given text; put a tokeniser before it")
    if isinstance(values, bytes | bytearray):
        found = np.frombuffer(values, np.uint8)
    else:
        found = values.numpy(force=True) if torch.is_tensor(values) else np.asarray(values)
    kinds = "iu" if name == "input_ids" else _NUMPY_KINDS[code]
    if found.ndim != 1 or (found.size and found.dtype.kind not in kinds):
        advice = (
            "Give it one document at a time; a tokeniser adds a batch dimension when it is called "
            "with return_tensors="
        )
        if found.ndim == 1 and name != "input_ids":
            advice = "A field has the type of its pad value, so write 0.0 for floats and 0 for ints"
        raise TypeError(
            f'Pack needs a 1-D sequence of {_CONTENTS[code]} as "{name}", not '
            f"{type(values).__name__} of shape {found.shape} and type {found.dtype}. {advice}"
        )
    return array(code, found.astype(code, copy=False).tobytes())
