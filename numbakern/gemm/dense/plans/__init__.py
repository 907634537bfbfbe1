"""For each kernel: its config, the problems that it takes, its cost model and its launch. None imports Numba."""
