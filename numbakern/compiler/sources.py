"""Which of our source files shape a kernel, found without importing any of them."""

import functools
import hashlib
import re
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^\s*from (numbakern[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_HOST_LAYERS = {"call", "dispatch", "emulator", "runtime"}
"""These reach a kernel only through its config, so imports are not followed into them from outside."""


def digest(module: str) -> str:
    """A digest of `module` and all that it imports from this package, as this process first saw them."""
    return hashlib.sha256("".join(_read(path)[0] for path in _closure(module)).encode()).hexdigest()


def unchanged(module: str) -> bool:
    """Whether the files behind `digest(module)` still hold what it describes."""
    return all(_read.__wrapped__(path)[0] == _read(path)[0] for path in _closure(module))


@functools.cache
def _closure(module: str) -> tuple[Path, ...]:
    found: dict[str, Path] = {}
    waiting = [module, "numbakern.compiler.frontend"]
    while waiting:
        name = waiting.pop()
        if name not in found and (path := _locate(name)):
            found[name] = path
            waiting += [other for other in _read(path)[1] if _layer(other) not in _HOST_LAYERS - {_layer(module)}]
    return tuple(path for _, path in sorted(found.items()))


def _layer(module: str) -> str:
    return module.partition(".")[2].partition(".")[0]


@functools.cache
def _locate(module: str) -> Path | None:
    if module.startswith("numbakern."):
        path = _ROOT.joinpath(*module.split(".")).with_suffix(".py")
        return path if path.is_file() else None
    from importlib.util import find_spec

    spec = find_spec(module) if module != "numbakern" else None
    return Path(spec.origin) if spec and spec.origin else None


@functools.cache
def _read(path: Path) -> tuple[str, tuple[str, ...]]:
    """A file's digest, and every name that it imports which could be a module of ours."""
    text = path.read_bytes()
    names = []
    for package, members in _IMPORT.findall(text.decode()):
        names += [package, *(f"{package}.{member}" for member in re.findall(r"\b[a-z]\w*", members))]
    return hashlib.sha256(text).hexdigest(), tuple(names)
