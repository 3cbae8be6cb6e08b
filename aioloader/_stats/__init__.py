"""Counters, and what they say."""
