"""Everything that touches other code's globals or objects."""
