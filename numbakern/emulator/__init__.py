"""A PTX interpreter that runs compiled kernels with no GPU, and is stricter than one. See docs/emulator.md."""
