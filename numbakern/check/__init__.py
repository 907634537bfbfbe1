"""`numbakern check`: every family of ops against its reference, on the card at hand. docs/check.md is the manual."""
