"""The vocabulary that keeps kernels short: elements, tiles in shared memory, rings, orders and reductions."""
