"""A kernel in CUDA C++ to a `Binary`, through NVRTC, with the types of its parameters."""

import hashlib
import itertools
import re
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numbakern.base.dtypes import DType
from numbakern.base.errors import CompileError, DeviceError
from numbakern.base.launch import Binary
from numbakern.compiler import toolchain
from numbakern.compiler.assembler import assemble
from numbakern.compiler.kinds import ScalarKind, parameter_codes

_VALUE, _POINTER, _CONSTANT_POINTER = "vpc"
_INCLUDE = re.compile(r'^\s*#\s*include\s*(?:["<]([^">]+))?', re.MULTILINE)
_CODES = {
    "bool": "?",
    "char": "b",
    "signed char": "b",
    "unsigned char": "B",
    "short": "h",
    "unsigned short": "H",
    "int": "i",
    "unsigned": "I",
    "long": "l",
    "unsigned long": "L",
    "long long": "q",
    "unsigned long long": "Q",
    "float": "f",
    "double": "d",
}
_OTHER = "V"
_MOST_LOG_LINES = 12

# PTX cannot tell a pointer from an integer, so the C++ compiler spells the signature out, two letters a parameter.
_SIGNATURE = """
namespace numbakern {{
template <class T> constexpr char code = '{other}';
{codes}
struct Parameter {{ char way, code; }};
template <class T> constexpr Parameter parameter = {{'{value}', code<T>}};
template <class T> constexpr Parameter parameter<T*> = {{'{pointer}', code<T>}};
template <class T> constexpr Parameter parameter<const T*> = {{'{constant}', code<T>}};
template <int N> struct Signature {{ Parameter parameters[N + 1]; }};
template <class... T> __host__ __device__ constexpr Signature<sizeof...(T)> describe(void (*)(T...)) {{
    return {{{{parameter<T>..., {{'.', '.'}}}}}};
}}
}}
__device__ auto numbakern_signature = numbakern::describe(decltype(&{name})());
"""


class Parameter(NamedTuple):
    pointer: bool
    writable: bool
    dtype: DType | None
    """Of the value, or of what it points to. None stands for any type that is not a plain number."""


def parameters_of(ptx: str) -> list[Parameter]:
    """The parameters of a kernel that `compile_cpp` made."""
    numbers = re.findall(r"numbakern_signature\[\d+\] = \{([^}]*)\}", ptx)[0]
    letters = bytes(map(int, numbers.split(","))).decode().rstrip(".")
    return [
        Parameter(way != _VALUE, way == _POINTER, None if code == _OTHER else np.dtype(code))
        for way, code in zip(letters[::2], letters[1::2], strict=True)
    ]


def compile_cpp(source: str, name: str, options: Sequence[str], architecture: str) -> Binary:
    """Compile the `__global__` function `name`, which may be in a namespace or have template arguments."""
    codes = "\n".join(f"template <> constexpr char code<{kind}> = '{code}';" for kind, code in _CODES.items())
    ways = {"value": _VALUE, "pointer": _POINTER, "constant": _CONSTANT_POINTER}
    signature = _SIGNATURE.format(name=name, codes=codes, other=_OTHER, **ways)
    flags = [f"--gpu-architecture={architecture.replace('sm', 'compute')}", *_include_flags(), *options]
    ptx, entry = _to_ptx(f'{source}\n#line 1 "the name {name}"\n{signature}', name, flags)
    kinds = []
    for number, parameter in enumerate(parameters_of(ptx), 1):
        if not parameter.pointer and parameter.dtype is None:
            raise CompileError(f"parameter {number} of {name} is a class or an enum; expected a pointer or a number")
        kinds.append(ScalarKind(np.dtype("i8" if parameter.pointer else parameter.dtype), numpy=True))
    return assemble(ptx, entry, architecture, tuple(code for kind in kinds for code in parameter_codes(kind)))


def headers_digest(source: str, options: Sequence[str]) -> str:
    """Text that changes with any header of the user's own that the source may include, however indirectly."""
    options = [*options, *map(" ".join, itertools.pairwise(options))]  # a value may follow its flag
    folders = [Path(), *(Path(folder) for option in options for folder in _values(option, "-I|--include-path"))]
    waiting = [(Path(), name) for option in options for name in _values(option, "-include|--pre-include")]
    waiting += [(Path(), name) for name in _INCLUDE.findall(source)]
    found: dict[Path, str] = {}
    while waiting:
        beside, name = waiting.pop()
        if not name:  # a macro names it, so only the compiler can tell which it is
            return uuid.uuid4().hex
        for path in ((folder / name).resolve() for folder in (beside, *folders)):
            if path not in found and path.is_file():
                found[path] = text = path.read_text(errors="surrogateescape")
                waiting += [(path.parent, other) for other in _INCLUDE.findall(text)]
    return hashlib.sha256(ascii(list(found.values())).encode()).hexdigest()


def _values(option: str, names: str) -> list[str]:
    return re.findall(rf'^(?:{names})[= ]?"?([^"]+)', option)


def _include_flags() -> list[str]:
    from cuda.pathfinder import find_nvidia_header_directory

    return [f"-I{folder}" for library in ("cudart", "cccl") if (folder := find_nvidia_header_directory(library))]


def _to_ptx(source: str, name: str, flags: list[str]) -> tuple[str, str]:
    """The PTX, and the entry's name in it."""
    from cuda.bindings import nvrtc

    def checked(answer: tuple[Any, ...]) -> Any:
        if answer[0]:
            raise DeviceError(f"NVRTC failed with {answer[0].name}. {toolchain.REMEDY}")
        return answer[-1]

    def text(size: Any, read: Any) -> str:
        buffer = bytearray(checked(size(program)))
        checked(read(program, buffer))
        return buffer.rstrip(b"\0").decode(errors="replace")

    try:
        program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"source", 0, [], []))
    except RuntimeError as error:
        raise DeviceError(f"The CUDA C++ compiler, NVRTC, could not be loaded ({error}). {toolchain.REMEDY}") from None
    try:
        checked(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        if nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0]:
            log = [line for line in text(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).splitlines() if line]
            first = next((number for number, line in enumerate(log) if "error" in line), 0)
            raise CompileError("\n".join([f"{name} cannot be compiled:", *log[first : first + _MOST_LOG_LINES]]))
        entry = checked(nvrtc.nvrtcGetLoweredName(program, name.encode())).decode()
        return text(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), entry
    finally:
        nvrtc.nvrtcDestroyProgram(program)
