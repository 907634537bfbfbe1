"""Fast GPU kernels for NumPy users, written in Python."""
