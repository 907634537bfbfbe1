"""The gradients of the wide-key ops."""
