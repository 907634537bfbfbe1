"""The gradients of attention, recomputed from the lse."""
