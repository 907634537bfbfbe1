"""The backward pass in chunks of 16 tokens, on tensor cores."""
