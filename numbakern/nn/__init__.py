"""Norms, softmax and activations."""
