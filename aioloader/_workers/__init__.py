"""Gives each worker what a forked process would have had to itself."""
