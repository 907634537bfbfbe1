"""The glue between kernels: operators, gathers, reductions and NumPy's dispatch."""
