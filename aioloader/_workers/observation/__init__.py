"""Watches calls of the user's code, to learn what workers must not share."""
