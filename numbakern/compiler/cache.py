"""Compiled kernels, from memory, from disk or from the compiler. Only the last imports Numba.

An entry on disk is one file, named for the digest of everything that shapes its code. It holds the SHA-256 of the
rest, a line of JSON, and then the cubin. Numba's own `cache=True` misses edits to helpers and ignores options.
"""

import contextlib
import gc
import hashlib
import json
import os
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from numbakern.base.fifo_cache import FifoCache
from numbakern.base.files import cache_directory, write_atomically
from numbakern.base.kernel_ref import KernelRef
from numbakern.base.launch import Binary, Resources
from numbakern.compiler import guard, sources, toolchain

_SUFFIX = ".kernel"
_CHECKSUM_BYTES = 32
_MOST_BYTES = 1 << 30
_TRIMS_PER_FILL = 64
"""A trim reads the whole folder, so it follows about this many of the writes that add up to `_MOST_BYTES`."""
_FORMAT = tuple(Binary.__annotations__)
_FROZEN_BY_PYTHON = 1000
"""Python 3.12 starts with a few hundred frozen objects. With more, the program has called `gc.freeze` itself."""
_FIRST_SETTINGS = toolchain.numba_settings()
"""Numba reads some settings once and others at each compile. A key covers these and the present ones."""
_in_memory: FifoCache["Request", Binary] = FifoCache(512)


class Request(NamedTuple):
    """What to compile. It pickles, so that other processes can fill the disk cache."""

    builder: KernelRef[Any]
    config: Hashable
    """Its `repr` must show everything that `build` reads from it."""
    architecture: str


def load(request: Request) -> Binary:
    """The compiled kernel."""
    binary = _in_memory.get(request)
    if binary is None:
        found = _load_or_compile(request)
        binary = _in_memory.get(request) or _in_memory.remember(request, found)
    return binary


def has(request: Request) -> bool:
    """Whether the disk holds an entry for it."""
    return _path(_identity(request)).is_file()


def compile_afresh(request: Request) -> Binary:
    """Compile, with no cache involved."""
    with guard.compiling(), _collector_paused():
        from numbakern.compiler.frontend import compile_kernel

        return compile_kernel(request.builder.build(request.config), request.architecture)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Numba makes so many objects that collecting among them takes up to a fifth of the time."""
    collecting, importing = gc.isenabled(), "numba.cuda" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            if importing and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
                # Numba's modules are here to stay. This moves them to the oldest generation without visiting them.
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def stored(identity: str, make: Callable[[], Binary], keep: Callable[[], bool] = lambda: True) -> Binary:
    """The binary that `identity` names with this toolchain. On a miss, `make` it and, if `keep()`, store it."""
    path = _path(identity)
    binary = _read(path)
    if binary is None:
        with guard.compiling():
            binary = _read(path)  # the thread that this one waited for may have stored it
            if binary is None:
                binary = make()
                if keep():
                    _write(path, binary)
    return binary


def directory() -> Path:
    return cache_directory() / "kernels"


def entries() -> list[Path]:
    return sorted(directory().glob("*" + _SUFFIX))


def clear() -> int:
    """Remove every entry, and any draft that a killed process left. Returns the number of entries."""
    found = entries()
    for path in (*found, *directory().glob(f".*{_SUFFIX}.*.tmp")):
        path.unlink(missing_ok=True)
    return len(found)


def _identity(request: Request) -> str:
    return f"{request!r} {sources.digest(request.builder.module)}"


def _path(identity: str) -> Path:
    key = f"{identity} {_FORMAT} {toolchain.fingerprint()} {_FIRST_SETTINGS} {toolchain.numba_settings()}"
    return directory() / (hashlib.sha256(key.encode()).hexdigest() + _SUFFIX)


def _load_or_compile(request: Request) -> Binary:
    module = request.builder.module
    # A file that was edited while this process ran no longer matches its digest, so that binary is not kept.
    return stored(_identity(request), lambda: compile_afresh(request), lambda: sources.unchanged(module))


def _read(path: Path) -> Binary | None:
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    checksum, body = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
    if _checksum(path, body) != checksum:
        return None
    with contextlib.suppress(OSError):  # the folder may be read-only
        os.utime(path)
    header, _, cubin = body.partition(b"\n")
    fields = json.loads(header)
    resources = Resources(**fields["resources"] | {"warnings": tuple(fields["resources"]["warnings"])})
    return Binary(
        **fields
        | {name: tuple(fields[name]) for name in ("parameters", "names")}
        | {"resources": resources, "cubin": cubin}
    )


def _write(path: Path, binary: Binary) -> None:
    fields = asdict(binary)
    body = b"\n".join((json.dumps(fields | {"cubin": None}).encode(), binary.cubin))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, checksum := _checksum(path, body), body)
        if int.from_bytes(checksum, "big") % _MOST_BYTES < _TRIMS_PER_FILL * len(body):  # a draw that needs no state
            _trim()
    except OSError as error:
        warnings.warn(
            f"Compiled kernels cannot be kept in {path.parent} ({error.strerror}), so each process compiles again. "
            "Set NUMBAKERN_CACHE_DIR to a folder that can be written.",
            RuntimeWarning,
            stacklevel=1,
        )


def _trim() -> None:
    """Remove the entries that were used longest ago, until the rest fit. Another process may be doing the same."""
    found, total = [], 0
    for path in entries():
        with contextlib.suppress(FileNotFoundError):
            found.append((path.stat(), path))
    for status, path in sorted(found, key=lambda entry: -entry[0].st_mtime_ns):
        if (total := total + status.st_size) > _MOST_BYTES:
            with contextlib.suppress(OSError):  # in a shared folder it may be another user's
                path.unlink()


def _checksum(path: Path, body: bytes) -> bytes:
    """It covers the name too, so that an entry under another's name is refused."""
    return hashlib.sha256(path.name.encode() + body).digest()
