"""Planning the backward kernels."""
