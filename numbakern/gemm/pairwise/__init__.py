"""Distances between two sets of points, and what is reduced from them at once: neighbours and kernel sums."""
