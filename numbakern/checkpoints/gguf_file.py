"""`load_gguf`."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from numbakern.base.dtypes import BFLOAT16
from numbakern.checkpoints.reading import MappedFile, blamed_on, progress
from numbakern.quantization.array import QuantizedArray
from numbakern.quantization.files import as_path
from numbakern.quantization.gguf_blocks import LAYOUTS

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def load_gguf(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Read a GGUF file onto the host, as `(tensors, metadata)`. Of a split file, give any one part.

    A tensor is a `QuantizedArray` or a NumPy array, with its axes in NumPy's order. A type that has no kernels becomes
    float32, with one warning. A file that is cut off or damaged, or a missing part, raises `ValueError`.

    >>> import gguf
    >>> writer = gguf.GGUFWriter("model.gguf", "llama")
    >>> blocks = nk.quantize(np.ones((2, 32), np.float32), "q8_0").to_gguf()
    >>> writer.add_tensor("output.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    >>> writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    (None, None, None, None)
    >>> nk.load_gguf("model.gguf")
    ({'output.weight': QuantizedArray('q8_0', shape=(2, 32), group_size=32)}, {'general.architecture': 'llama'})
    """
    path = as_path(path)
    files = _open_parts(path)
    with blamed_on(files[0][0].path):
        fields = files[0][1].fields.items()
        metadata = {name: field.contents() for name, field in fields if not name.startswith(("GGUF.", "split."))}
    tensors: dict[str, Any] = {}
    widened = set()
    with progress(path, sum(tensor.n_bytes for _, reader in files for tensor in reader.tensors)) as bar:
        for file, reader in files:
            for tensor in reader.tensors:
                with blamed_on(file.path, tensor.name):
                    if tensor.name in tensors:
                        raise ValueError("there is a tensor that an earlier part has too")
                    tensors[tensor.name] = array = _convert(tensor)
                if isinstance(array, np.ndarray) and array.nbytes != tensor.n_bytes:
                    widened.add(tensor.tensor_type.name)
                file.drop_pages()
                bar.update(tensor.n_bytes)
    if widened:
        types = ", ".join(sorted(widened))
        warnings.warn(f"{path} has tensors of {types}, which have no kernels. They are now float32", stacklevel=2)
    return tensors, metadata


def _open(path: Path) -> tuple[MappedFile, Any]:
    from numbakern.checkpoints.gguf_reader import Reader

    file = MappedFile(path)
    with blamed_on(path):
        return file, Reader(file)


def _open_parts(path: Path) -> list[tuple[MappedFile, Any]]:
    """Every part's header is checked before any tensor is read."""
    given = _open(path)
    count = field.contents() if (field := given[1].get_field("split.count")) else 1
    if count in (0, 1):
        return [given]
    with blamed_on(path):
        if not (named := _SPLIT.fullmatch(path.name)) or int(named[2]) != count:
            raise ValueError(f"it is one of {count} parts; expected a name that ends as -00001-of-{count:05}.gguf does")
        paths = [path.with_name(f"{named[1]}-{number:05}-of-{named[2]}{named[3]}") for number in range(1, count + 1)]
        if missing := [each.name for each in paths if not each.is_file()]:
            raise ValueError(f"its part {missing[0]} is missing")
    return [given if each == path else _open(each) for each in paths]


def _convert(tensor: Any) -> Any:
    import gguf

    name, shape = tensor.tensor_type.name.lower(), tuple(tensor.shape[::-1].tolist())
    if name in LAYOUTS:
        return QuantizedArray.from_gguf(tensor.data, name, shape)
    if name == "bf16" or tensor.data.dtype != np.uint8:
        return np.array(tensor.data.view(BFLOAT16) if name == "bf16" else tensor.data)
    try:
        return gguf.dequantize(tensor.data, tensor.tensor_type)
    except NotImplementedError:
        raise ValueError(f"the type is {name}, which the gguf package cannot decode") from None
