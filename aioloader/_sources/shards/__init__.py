"""Reads `Shards` and `Mix`, whose order and shares the loader plans."""
