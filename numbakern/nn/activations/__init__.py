"""Activations, plain and gated, and their gradients."""
