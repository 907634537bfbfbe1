"""The gradients of the causal convolution."""
