"""Stable sorting along an axis."""
