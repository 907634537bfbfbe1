"""Finding the bin of each value, and counting the values in each bin."""
