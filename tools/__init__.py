"""Commands for those who work on numbakern. They are not part of the wheel."""
