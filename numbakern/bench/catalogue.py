"""Finding benchmarks, the library's own or those of a user's files, and filtering their cases."""

import fnmatch
import importlib
import pkgutil
import re
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numbakern.bench import cases
from numbakern.bench.definition import Benchmark, Case, Override, split_list

_FIRST = ("gemm", "quantization", "attention")
"""The order of the families in reports. The others follow by name."""


def built_in() -> list[Benchmark]:
    names = [module.name for module in pkgutil.iter_modules(cases.__path__)]
    names.sort(key=lambda name: (_FIRST.index(name) if name in _FIRST else len(_FIRST), name))
    modules = (importlib.import_module(f"{cases.__name__}.{name}") for name in names)
    return list(dict.fromkeys(benchmark for module in modules for benchmark in _among(vars(module))))


def from_file(path: Path) -> list[Benchmark]:
    if not path.is_file():
        raise ValueError(f"--file is {path}; expected a Python file")
    found = _among(runpy.run_path(str(path), run_name=path.stem))
    if not found:
        raise ValueError(f"{path} defines no benchmark; expected a function under @nk.bench.benchmark")
    return found


def _among(names: Mapping[str, Any]) -> list[Benchmark]:
    return [value for value in names.values() if isinstance(value, Benchmark)]


def matches(case: Case, pattern: str) -> bool:
    """Whether the case's name holds the pattern. `*` and `?` are wild, and brackets stand for themselves."""
    name, pattern = (re.sub(r"\s*([,=])\s*", r"\1", text.strip()) for text in (case.name, pattern))
    return fnmatch.fnmatchcase(name, f"*{pattern.replace('[', '[[]')}*")


def separate(patterns: Sequence[str], among: Sequence[Case]) -> list[str]:
    """The patterns one by one. Names hold commas too, so `a,b` is a list only if it is no part of a name."""

    def is_list(text: str) -> bool:
        return "," in text and not {"[", "="} & set(text) and not any(matches(case, text) for case in among)

    return [pattern for text in patterns for pattern in (split_list(text) if is_list(text) else [text])]


def select(
    benchmarks: Sequence[Benchmark], patterns: Sequence[str] = (), overrides: Sequence[Override] = ()
) -> list[Case]:
    """The cases that match any of the patterns, or all if there are none."""
    every = [case for benchmark in benchmarks for case in benchmark.cases(overrides)]
    chosen: dict[str, Case] = {}
    for pattern in separate(patterns, every) or ("",):
        matching = [case for case in every if matches(case, pattern)]
        if not matching:
            raise ValueError(f"pattern is {pattern!r}; expected part of a name that `numbakern bench --list` shows")
        for case in matching:
            if chosen.setdefault(case.name, case) is not case:
                raise ValueError(f"two benchmarks are called {case.benchmark.name}; expected distinct names")
    axes = {axis for case in chosen.values() for axis in case.values}
    for override in overrides:
        if override.name not in axes:
            raise ValueError(f"--axis names {override.name}; expected one of {', '.join(sorted(axes)) or 'none'}")
    return [case for case in every if chosen.get(case.name) is case]


class Selection(NamedTuple):
    """A choice of cases. It can be pickled for a child process, as a user's benchmarks may not be."""

    patterns: Sequence[str] = ()
    files: Sequence[Path] = ()
    overrides: Sequence[Override] = ()
    excluded: Sequence[str] = ()

    def cases(self) -> list[Case]:
        benchmarks = [each for path in self.files for each in from_file(path)] or built_in()
        chosen = select(benchmarks, self.patterns, self.overrides)
        excluded = separate(self.excluded, chosen)
        return [case for case in chosen if not any(matches(case, pattern) for pattern in excluded)]
