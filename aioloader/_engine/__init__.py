"""One pass over a dataset: plan, fetch, transform, collate, deliver."""
