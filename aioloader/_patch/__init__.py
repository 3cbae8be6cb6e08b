"""Puts DataLoaders that other code has made on aioloader."""
