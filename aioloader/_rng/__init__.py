"""Gives each sample, batch or worker its own random draws."""
