"""Numba's pages of compiler errors, cut down to the user's line and its cause."""

import contextlib
import linecache
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from numba.core import errors as numba_errors
from numba.cuda.core import errors as cuda_errors

from numbakern.base.errors import CompileError

_LIBRARIES = [Path(file).resolve().parents[1] for file in (__file__, numba_errors.__file__, cuda_errors.__file__)]
_ERRORS = (
    *(errors.NumbaError for errors in (numba_errors, cuda_errors)),
    *(errors.UnsupportedBytecodeError for errors in (numba_errors, cuda_errors)),
)
_NOISE = ("Failed in ", "During:", "Internal error")


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    """Turn a failure in a user's code into a `CompileError`. Numba's full report stays as its `__context__`."""
    try:
        yield
    except _ERRORS as error:
        text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
        places = [(Path(file).resolve(), int(line)) for file, line in re.findall(r'File "([^"]+)", line (\d+)', text)]
        places += _functions_being_compiled(error)
        theirs = [(str(path), line) for path, line in places if not any(map(path.is_relative_to, _LIBRARIES))]
        if not theirs:
            raise
        file, line = theirs[0]
        cause = [row.strip() for row in text.splitlines() if row.strip() and not row.startswith(_NOISE)]
        detail = cause[1].removeprefix(">>> ") if len(cause) > 1 and cause[0].endswith(":") else ""
        raise CompileError(
            f'This cannot be compiled for the GPU:\n  File "{file}", line {line}\n'
            f"    {linecache.getline(file, line).strip()}\n{cause[0][:300]} {detail[:200]}".rstrip()
        ) from None


def _functions_being_compiled(error: Exception) -> list[tuple[Path, int]]:
    """The lines that type inference had reached, innermost first. Numba's text names none for a failed overload."""
    holders = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    locations = [getattr(error, "loc", None), *reversed([getattr(holder, "loc", None) for holder in holders])]
    return [(Path(each.filename).resolve(), each.line) for each in locations if each and hasattr(each, "filename")]
