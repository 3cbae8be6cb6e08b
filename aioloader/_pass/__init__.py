"""One pass over the data: its parts, its threads, and the batches that it delivers."""
