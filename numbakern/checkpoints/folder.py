"""`load_checkpoint`: a model's folder, its config and its shards."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from numbakern.base import dtypes
from numbakern.checkpoints import layers
from numbakern.checkpoints.reading import MappedFile, blamed_on, progress
from numbakern.quantization.files import as_path
from numbakern.quantization.formats import E8M0

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d{1,5})\.safetensors)")
_SIDE_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where the first versions of these tools wrote their settings."""
_DTYPES = {f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)} | {
    "BOOL": dtypes.BOOL,
    "F16": dtypes.FLOAT16,
    "BF16": dtypes.BFLOAT16,
    "F32": dtypes.FLOAT32,
    "F64": dtypes.FLOAT64,
    "C64": dtypes.COMPLEX64,
    "F8_E4M3": dtypes.FP8_E4M3,
    "F8_E5M2": dtypes.FP8_E5M2,
    "F8_E8M0": E8M0,
}


class _Stored(NamedTuple):
    file: MappedFile
    array: Any


def load_checkpoint(folder: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Read a folder of safetensors files and its config.json onto the host, as `(tensors, config)`.

    A layer that GPTQ, AWQ, compressed-tensors, fp8 or MXFP4 quantized becomes one `QuantizedArray`, `"<layer>.weight"`,
    of shape (outputs, inputs). The rest are NumPy arrays. A file that is cut off, a missing shard or an unknown scheme
    raises `ValueError`.

    >>> import pathlib, safetensors.numpy
    >>> safetensors.numpy.save_file({"norm.weight": np.ones(2, np.float32)}, "model.safetensors")
    >>> _ = pathlib.Path("config.json").write_text('{"hidden_size": 2}')
    >>> nk.load_checkpoint(".")
    ({'norm.weight': array([1., 1.], dtype=float32)}, {'hidden_size': 2})
    """
    folder = as_path(folder)
    if folder.is_file():
        raise ValueError(f"{folder} is a file; expected a model's folder. nk.load_gguf reads a GGUF file")
    shards, listed = _find_shards(folder)
    config = _read_object(folder / "config.json")
    settings_path, settings = _quantization_settings(folder, config)
    stored = _map_shards(shards)
    if missing := [name for name in listed if name not in stored]:
        raise ValueError(f"{folder / listed[missing[0]]} cannot be loaded: it lacks {missing[0]}, which {_INDEX} lists")
    with blamed_on(settings_path):
        found = layers.find({name: each.array for name, each in stored.items()}, settings)

    tensors = {}
    with progress(folder, sum(each.array.nbytes for each in stored.values())) as bar:
        for name, layer in found.items():
            with blamed_on(stored[layer.sources[0]].file.path, name):
                tensors[name] = layer.build()
            for source in layer.sources:
                stored[source].file.drop_pages()
                bar.update(stored[source].array.nbytes)
    return tensors, config


def _read_object(path: Path) -> dict[str, Any]:
    with blamed_on(path):
        if not path.is_file():
            raise ValueError("it is missing")
        try:
            contents = json.loads(path.read_bytes())
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not JSON ({error})") from None
        if not isinstance(contents, dict):
            raise ValueError(f"it holds {type(contents).__name__}; expected a JSON object")
    return contents


def _quantization_settings(folder: Path, config: dict[str, Any]) -> tuple[Path, Any]:
    """A model that sees too may keep them with its language model's config."""
    for holder in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(holder, dict) and holder.get(key):
                return folder / "config.json", holder[key]
    for name, method in _SIDE_CONFIGS.items():
        if (folder / name).is_file():
            return folder / name, {"quant_method": method} | _read_object(folder / name)
    return folder / "config.json", None


def _find_shards(folder: Path) -> tuple[list[Path], dict[str, str]]:
    """The files, and the file of each tensor that an index lists."""
    present = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    names = [name for name in present if name.endswith(".safetensors")]
    listed: Any = {}
    if _INDEX in present:
        listed = _read_object(folder / _INDEX).get("weight_map")
        if not isinstance(listed, dict) or not all(
            isinstance(name, str) and _is_inside(name) for name in listed.values()
        ):
            raise ValueError(
                f"{folder / _INDEX} cannot be loaded: expected a weight_map that names files in its folder"
            )
        names = sorted(set(listed.values()))
    elif _SINGLE in present:
        names = [_SINGLE]
    elif shard := next(filter(None, map(_SHARD.fullmatch, names)), None):
        first = int(not any(re.search(r"-0+-of-", name) for name in names))
        numbers = range(first, int(shard[4]) + 1)
        names = [f"{shard[1]}{number:0{len(shard[2])}}{shard[3]}" for number in numbers]
    if not names:
        raise ValueError(
            f"{folder} has no .safetensors file; expected a model's folder, with its weights in that format"
        )
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise ValueError(f"{folder} cannot be loaded: its shard {missing[0]} is missing")
    return [folder / name for name in names], listed


def _is_inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def _map_shards(paths: list[Path]) -> dict[str, _Stored]:
    """safetensors checks each header against its file. It cannot give NumPy 8-bit floats, so the views are ours."""
    stored: dict[str, _Stored] = {}
    for path in paths:
        file = MappedFile(path)
        try:
            with safetensors.safe_open(path, "numpy"):
                length = int(file.view(0, "<u8", 1)[0])
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is cut off, damaged or not a safetensors file ({error})") from None
        header = json.loads(file.view(8, np.uint8, length).tobytes())
        header.pop("__metadata__", None)
        for name, entry in header.items():
            with blamed_on(path, name):
                if name in stored:
                    raise ValueError(f"there is a tensor that {stored[name].file.path.name} has too")
                if entry["dtype"] not in _DTYPES:
                    raise ValueError(f"the dtype is {entry['dtype']}; expected one of {', '.join(_DTYPES)}")
                flat = file.view(
                    8 + length + entry["data_offsets"][0], _DTYPES[entry["dtype"]], math.prod(entry["shape"])
                )
                stored[name] = _Stored(file, flat.reshape(entry["shape"]))
    return stored
