"""Products of dense matrices: `matmul`, `addmm` and `linear`."""
