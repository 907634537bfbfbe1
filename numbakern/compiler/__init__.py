"""Python to PTX to cubin, and the disk cache. The only user of llvmlite and of Numba's internals."""
