"""Devices, memory, streams and launches, and `Array` on top of them."""
