"""Attention whose queries are its keys, and whose keys may be tens of thousands wide: BDH's, and `rwkv8`."""
