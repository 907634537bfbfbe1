"""Mixtures of experts: `route`, `grouped_linear` and `moe`."""
