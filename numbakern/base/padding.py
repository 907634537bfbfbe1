"""The padding of tiles in shared memory, which a plan must know without importing the kernel."""


def padded_pitch(columns: int, itemsize: int, transposed: bool = False) -> int:
    """The bytes from one row of a `PaddedTile` to the next.

    `ldmatrix` reads 8 rows of 16 bytes at once. Where it cannot be used, a load reads 4 rows of 32 bytes.
    """
    return columns * itemsize + (32 if itemsize == 8 or (itemsize == 4 and transposed) else 16)
