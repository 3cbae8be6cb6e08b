"""Datasets that read from object stores. They need the `objects` extra."""

try:
    from aioloader.datasets._folder import ObjectFolder
    from aioloader.datasets._shards import Shards
    from aioloader.datasets._tokens import Tokens
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"aioloader.datasets needs {error.name}; install aioloader with its [objects] extra",
        name=error.name,
    ) from error

__all__ = ["ObjectFolder", "Shards", "Tokens"]

for _public in (ObjectFolder, Shards, Tokens):
    _public.__module__ = __name__  # pickles name these, and must outlive a file's move
