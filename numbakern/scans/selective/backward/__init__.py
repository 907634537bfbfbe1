"""The gradients of Mamba-1's scan."""
