"""Writing new keys and values into a dense or paged cache."""
