"""What the loader changes in, or must know of, other libraries."""
