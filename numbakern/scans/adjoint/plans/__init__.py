"""Planning the backward kernels. Nothing here imports Numba."""
