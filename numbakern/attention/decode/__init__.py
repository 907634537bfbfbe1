"""Decoding: a few queries against a long KV cache, whose keys are split among blocks and then combined."""
