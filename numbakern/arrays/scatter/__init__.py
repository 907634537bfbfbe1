"""Writing and accumulating through arrays of indices."""
