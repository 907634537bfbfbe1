"""Sums, means and extremes along any axes."""
