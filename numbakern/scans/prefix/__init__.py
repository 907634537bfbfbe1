"""Prefix scans along one axis: sums, products, extrema, users' own functions and linear recurrences."""
