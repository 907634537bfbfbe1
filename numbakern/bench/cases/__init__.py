"""The library's own benchmarks, a module for each family. They feed `numbakern bench`, `numbakern tune` and asv."""
