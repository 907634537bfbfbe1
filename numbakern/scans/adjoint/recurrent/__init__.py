"""The backward pass one token at a time."""
