"""The `numbakern` command."""
