"""Attention over dense, packed and paged keys, a tile of keys at a time and with no S×S buffer."""
