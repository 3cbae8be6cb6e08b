"""Puts sources, stages, runners and the engine together for one pass."""
