"""Stores a loader's progress, and fits stored progress to the loader that loads it."""
