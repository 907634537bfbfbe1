"""Quantized arrays in a safetensors file. docs/quantization.md defines the layout."""

import json
import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from numbakern.base.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from numbakern.base.files import user_path, write_atomically
from numbakern.call.creation import asnumpy
from numbakern.call.view import Spec
from numbakern.quantization.array import QuantizedArray, as_column_order
from numbakern.quantization.formats import format_named
from numbakern.quantization.scheme import Parts, Scheme, scheme_for

VERSION = 2
_VERSION_1_FORMATS = {"int8", "int4", "fp8_e4m3", "fp8_e5m2", "nvfp4", "mxfp4", "ternary", "binary"}
_VERSION_1_FORMATS |= {"q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"}
"""A file with only these, and no `column_order`, is written as version 1, which every release reads."""

_VERSION_KEY, _ARRAYS_KEY, _CHECKSUM_KEY = "numbakern.version", "numbakern.arrays", "numbakern.crc32"
_FIELDS = ("format", "shape", "group_size", "symmetric")
_MOST_AXES, _MOST_ELEMENTS = 64, 2**60
_DTYPE_NAMES = {FLOAT32: "F32", FLOAT16: "F16", INT32: "I32", INT8: "I8", UINT8: "U8"}


def save_quantized(path: str | os.PathLike[str], arrays: Mapping[str, QuantizedArray]) -> None:
    """Write `{name: q}` to a safetensors file. A reader, or a crash, sees either the old file or all of the new one.

    >>> nk.save_quantized("model.safetensors", {"w": nk.quantize(np.eye(2, dtype=np.float32), "int8")})
    >>> list(nk.load_quantized("model.safetensors"))
    ['w']
    """
    path = as_path(path)
    if not isinstance(arrays, Mapping):
        raise TypeError(f"arrays is {type(arrays).__name__}; expected a dictionary from names to QuantizedArrays")
    tensors, descriptions, version = {}, {}, 1
    for name, array in arrays.items():
        if not isinstance(name, str):
            raise TypeError(f"arrays has the key {name!r}; expected a string")
        if not isinstance(array, QuantizedArray):
            raise TypeError(f"arrays[{name!r}] is {type(array).__name__}; expected a QuantizedArray")
        descriptions[name] = {field: getattr(array, field) for field in _FIELDS}
        for part_name, part, spec in zip(Parts._fields, array.to_host()._parts, array._scheme.specs, strict=True):
            if spec is not None:
                tensors[f"{name}.{part_name}"] = np.asarray(part, spec.dtype, order="C").view(_stored(spec.dtype))
        if array.column_order is not None:
            tensors[f"{name}.column_order"] = np.ascontiguousarray(asnumpy(array.column_order))
        if array.column_order is not None or array.format not in _VERSION_1_FORMATS:
            version = VERSION
    metadata = {_VERSION_KEY: str(version), _ARRAYS_KEY: json.dumps(descriptions), _CHECKSUM_KEY: _checksum(tensors)}
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def load_quantized(path: str | os.PathLike[str]) -> dict[str, QuantizedArray]:
    """Read what `save_quantized` wrote, onto the host.

    A file that is cut off, inconsistent or of a newer version raises `ValueError` before any array is allocated. One
    whose data has changed raises it once that is read.

    >>> nk.save_quantized("model.safetensors", {"w": nk.quantize(np.eye(2, dtype=np.float32), "int8")})
    >>> nk.load_quantized("model.safetensors")["w"].shape
    (2, 2)
    """
    path = as_path(path)
    path.open("rb").close()  # for Python's own errors, which name the file
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            schemes = _schemes(metadata)
            _check_tensors(file, schemes)
            tensors = {key: file.get_tensor(key) for key in sorted(file.keys())}
        if _CHECKSUM_KEY in metadata and metadata[_CHECKSUM_KEY] != _checksum(tensors):
            raise ValueError(f"its data is damaged, since it does not match the {_CHECKSUM_KEY} of its metadata")
        return {name: _assemble(tensors, name, scheme) for name, scheme in schemes.items()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off, damaged or not a safetensors file ({error})") from None
    except ValueError as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from None


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is {type(path).__name__}; expected a string or a path")
    return user_path(path)


def _checksum(tensors: Mapping[str, Any]) -> str:
    crc = 0
    for key in sorted(tensors):
        crc = zlib.crc32(tensors[key], crc)
    return f"{crc:08x}"


def _stored(dtype: DType) -> DType:
    """The 8-bit floats are stored as bytes, which every reader of safetensors knows."""
    return dtype if dtype in _DTYPE_NAMES else UINT8


def _schemes(metadata: dict[str, str]) -> dict[str, Scheme]:
    version = metadata.get(_VERSION_KEY)
    if version is None:
        raise ValueError(f"its metadata has no {_VERSION_KEY}, so save_quantized did not write it")
    if version not in ("1", str(VERSION)):
        newer = version.isdecimal() and int(version) > VERSION
        remedy = ", so it needs a newer numbakern" if newer else ""
        raise ValueError(f"its format version is {version!r}; expected 1 or {VERSION}{remedy}")
    try:
        descriptions = json.loads(metadata.get(_ARRAYS_KEY, ""))
    except (ValueError, RecursionError):
        descriptions = None
    if not isinstance(descriptions, dict):
        raise ValueError(f"the {_ARRAYS_KEY} of its metadata is missing or damaged; expected a JSON object")
    return {name: _scheme(name, description) for name, description in descriptions.items()}


def _scheme(name: str, description: Any) -> Scheme:
    if not isinstance(description, dict) or description.keys() != set(_FIELDS) or None in description.values():
        raise ValueError(f"{name!r} is described as {description!r:.200}; expected its {', '.join(_FIELDS)}")
    format, shape, group_size, symmetric = (description[field] for field in _FIELDS)
    try:
        if not isinstance(shape, list) or any(type(extent) is not int for extent in shape):
            raise TypeError(f"shape is {shape!r:.200}; expected a list of integers")
        if len(shape) > _MOST_AXES or math.prod(max(abs(extent), 1) for extent in shape) >= _MOST_ELEMENTS:
            raise ValueError(f"shape is {shape!r:.200}; expected one that an array can have")
        return scheme_for(format_named(format, symmetric), tuple(shape), group_size, "the array")
    except (TypeError, ValueError) as error:
        raise ValueError(f"in {name!r}, {error}") from None


def _check_tensors(file: Any, schemes: dict[str, Scheme]) -> None:
    """Compare the header with the descriptions. safetensors has compared it with the file's length."""
    unclaimed = set(file.keys())
    for name, scheme in schemes.items():
        order = {f"{name}.column_order": Spec(scheme.shape[-1:], INT32)}
        for key, spec in (_tensors(name, scheme) | (order if order.keys() <= unclaimed else {})).items():
            if spec is None:
                continue
            if key not in unclaimed:
                raise ValueError(f"the tensor {key!r} is missing; expected it for {scheme}")
            unclaimed.remove(key)
            header = file.get_slice(key)
            found = header.get_dtype(), tuple(header.get_shape())
            wanted = _DTYPE_NAMES[_stored(spec.dtype)], spec.shape
            if found != wanted:
                raise ValueError(f"the tensor {key!r} has dtype and shape {found}; expected {wanted} for {scheme}")
    if unclaimed:
        raise ValueError(f"the tensor {min(unclaimed)!r} is part of no array that the metadata describes")


def _tensors(name: str, scheme: Scheme) -> dict[str, Spec | None]:
    return {f"{name}.{part}": spec for part, spec in scheme.specs._asdict().items()}


def _assemble(tensors: Mapping[str, Any], name: str, scheme: Scheme) -> QuantizedArray:
    parts = (spec and tensors[key].view(spec.dtype) for key, spec in _tensors(name, scheme).items())
    order = tensors.get(f"{name}.column_order")
    order = None if order is None else as_column_order(order, scheme.shape[-1])
    return QuantizedArray._assemble(scheme, Parts(*parts), order)
