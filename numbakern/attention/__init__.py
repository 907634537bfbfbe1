"""Attention, and the ops that prepare its keys: `rope` and `append_kv`."""
