"""The `gguf` package's reader, made to refuse a damaged header before it costs time or memory."""

from typing import Any

import numpy as np

from numbakern.checkpoints.reading import MappedFile

try:
    import gguf
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"load_gguf needs the `gguf` extra ({error}): pip install gguf", name="gguf") from error

_MOST_ENTRIES, _MOST_TENSORS, _LONGEST_STRING = 2**22, 2**20, 2**27


class Reader(gguf.GGUFReader):
    def __init__(self, file: MappedFile) -> None:
        self._file = file
        if file.view(0, np.uint8, 4).tobytes() != b"GGUF":
            raise ValueError("it does not start with GGUF, so it is another kind of file, or a failed download")
        if not file.view(4, "<u2", 1)[0]:
            raise ValueError("it is big-endian; expected little-endian, as `gguf-convert-endian` can make it")
        super().__init__(file.path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        return self._file.view(int(offset), dtype, int(count))

    def _get_str(self, offset: int) -> Any:
        _limit("bytes in a string", self._get(offset, np.uint64)[0], _LONGEST_STRING)
        return super()._get_str(offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == gguf.GGUFValueType.ARRAY:
            _limit("entries in a list", self._get(orig_offs + 4, np.uint64)[0], _MOST_ENTRIES)
        return super()._get_field_parts(orig_offs, raw_type)

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        _limit("tensors", count, _MOST_TENSORS)
        return super()._build_tensor_info(offs, count)


def _limit(what: str, count: int, most: int) -> None:
    if count > most:
        raise ValueError(f"its header is damaged, since it gives {count} {what}; expected at most {most}")
