"""Adapters for frameworks that would replace an AioLoader with a plain DataLoader."""
