"""A few rows of `x` times a quantized weight on Hopper, in one launch."""
