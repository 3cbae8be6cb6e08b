"""What `transform=` can hold, one kind of stage to a file."""
