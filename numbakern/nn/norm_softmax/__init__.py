"""The norms and softmax, which share their kernels: each reduces a row, and then normalizes it."""
