"""`Tokens` from a disk, and shards from a store that keeps failing."""
