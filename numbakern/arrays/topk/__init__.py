"""The largest entries along an axis."""
