"""Products with quantized operands: `linear` on a `QuantizedArray`, and `bitlinear`."""
