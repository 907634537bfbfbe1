"""Choosing a kernel and its config for a problem on a card. It knows no family."""
