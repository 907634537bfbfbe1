"""Writing new keys and values into a dense or paged cache, with rotary position embedding if it is asked for."""
