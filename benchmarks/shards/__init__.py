"""`Shards` against WebDataset and Hugging Face streaming, and what starting and resuming cost."""
