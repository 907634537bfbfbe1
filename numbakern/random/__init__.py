"""Random numbers by Philox: arrays of them from a `Generator`, and single ones inside your own functions."""

from numbakern.random.generator import Generator, default_rng
from numbakern.random.stateless import normal_at, uniform_at

__all__ = ["Generator", "default_rng", "normal_at", "uniform_at"]
