"""A half-precision `x` times a quantized weight on Hopper: TMA streams the codes, and warpgroups multiply them."""
