"""What a pass reads, in which order, and how far it has come. No threads."""
