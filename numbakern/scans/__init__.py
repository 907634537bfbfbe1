"""Prefix scans, and the recurrences of sequence models."""
