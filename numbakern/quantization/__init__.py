"""Low-bit formats, `QuantizedArray` and its files, and the kernels of `quantize` and `dequantize`.

The kernels are in quantize_one_pass.py, quantize_two_pass.py, check_range.py and dequantize.py. They are built from
scales.py (a group's statistics and scale), encoder.py (values to codes), decoder.py (codes to values) and storage.py.
"""
