"""The asv suite. Its cases are those of `numbakern bench`. docs/benchmarking.md says how to run it."""
