"""Timing each kernel's candidate configs on a card, and keeping the best in a table. docs/tuning.md is the manual."""
