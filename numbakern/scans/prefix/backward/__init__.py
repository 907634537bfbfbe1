"""The gradients of `linear_recurrence`."""
