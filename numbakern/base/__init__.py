"""Dtypes, errors, options and the records that every layer shares."""
