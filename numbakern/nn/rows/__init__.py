"""The ops that rescale each row by statistics of that row. They share one kernel."""
