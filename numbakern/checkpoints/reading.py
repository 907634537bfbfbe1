"""What both loaders do alike: map a file, show progress, and name the file in every error."""

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file, blamed_on(path):
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def view(self, offset: int, dtype: DTypeLike, count: int) -> NDArray[Any]:
        """Elements where they lie in the file. What is kept must be copied, since the file may change."""
        if (end := offset + count * np.dtype(dtype).itemsize) > len(self._map):
            raise ValueError(f"it is cut off or damaged: it has {len(self._map)} bytes, and needs at least {end}")
        return np.frombuffer(self._map, dtype, count, offset)

    def drop_pages(self) -> None:
        """Without this, every page that was read would count as the process's memory to the end."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)


@contextlib.contextmanager
def blamed_on(path: Path, tensor: str | None = None) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} cannot be loaded: {f'in {tensor}, ' if tensor else ''}{error}") from None


def progress(path: Path, nbytes: int) -> Any:
    """A bar that shows only on a terminal."""
    from tqdm import tqdm

    return tqdm(desc=path.name, total=nbytes, unit="B", unit_scale=True, leave=False, disable=None)
