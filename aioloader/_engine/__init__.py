"""Moves blocks of samples through steps, in order. It knows only the protocols."""
