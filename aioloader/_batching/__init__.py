"""From samples to batches: grouping, collating and placing them."""
