"""Low-bit formats: their descriptions, `QuantizedArray`, its files, and the kernels that encode and decode."""
