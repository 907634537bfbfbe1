"""The forward kernels for many queries, and the general ones that also decode."""
