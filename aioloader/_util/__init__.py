"""Small helpers that several layers use."""
