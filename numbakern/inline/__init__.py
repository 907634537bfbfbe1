"""Kernels made of users' own code, and the elementwise engine."""
