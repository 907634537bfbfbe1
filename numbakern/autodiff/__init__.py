"""`vjp`, and what it shares with `numbakern.torch`. The rule of each op is in the `grad.py` beside it."""
