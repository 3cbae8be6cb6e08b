"""What a large host needs to know: rate against core count, and how busy a GPU is kept."""
