"""Versioned JSON files: writing them whole, and reading them with errors that name the cause."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from numbakern.base.files import write_atomically

_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "an integer"}
_REQUIRED: Any = object()
_SMALLEST, _LARGEST = 1e-100, 1e100
"""Between these, no square or quotient of two numbers overflows."""


class Node(NamedTuple):
    """A value in a document, with the way to it."""

    value: Any
    file: Path
    place: str = ""

    def fault(self, expected: str) -> ValueError:
        shown = json.dumps(self.value)
        shown = shown if len(shown) <= 60 else shown[:57] + "..."
        return ValueError(f"{self.file}: {self.place or 'the top level'} is {shown}; expected {expected}")

    def read(self, kind: type) -> Any:
        """The value, which must be of this kind. A `float` is any finite number that is not negative."""
        if kind is float:
            if type(self.value) not in (int, float) or not 0 <= self.value < _LARGEST:
                raise self.fault(f"a finite number that is not negative, and under {_LARGEST:g}")
            return float(self.value) if self.value >= _SMALLEST else 0.0
        if kind is int and (type(self.value) is int or (type(self.value) is float and self.value.is_integer())):
            if abs(self.value) >= 2**64:
                raise self.fault("an integer of at most 64 bits")
            return int(self.value)
        if type(self.value) is not kind:
            raise self.fault(_KINDS[kind])
        return self.value

    def child(self, name: str) -> "Node":
        place = f"{self.place}.{name}".lstrip(".")
        if name not in self.read(dict):
            raise ValueError(f"{self.file}: {place} is missing")
        return Node(self.value[name], self.file, place)

    def has(self, name: str) -> bool:
        return self.read(dict).get(name) is not None

    def get(self, name: str, kind: type, default: Any = _REQUIRED) -> Any:
        """A field. With a `default`, it may be absent or null."""
        return self.child(name).read(kind) if default is _REQUIRED or self.has(name) else default

    def among(self, name: str, choices: tuple[str, ...]) -> str:
        if self.get(name, str) not in choices:
            raise self.child(name).fault(f"one of {', '.join(choices)}")
        return str(self.value[name])

    def items(self, name: str) -> list["Node"]:
        """The members of a field that is a list."""
        field = self.child(name)
        return [Node(item, self.file, f"{field.place}[{index}]") for index, item in enumerate(field.read(list))]

    def scalars(self, name: str) -> dict[str, Any]:
        """A field that is an object of numbers, strings, booleans and nulls."""
        field = self.child(name)
        for key, value in field.read(dict).items():
            if isinstance(value, dict | list) or (isinstance(value, int | float) and not abs(value) < _LARGEST):
                raise field.child(key).fault("a finite number, a string, true, false or null")
        return dict(field.value)


class Format(NamedTuple):
    """A kind of file. Readers take every version up to `version`, and pass over fields that they do not know."""

    name: str
    version: int
    most_bytes: int

    def read(self, path: Path) -> Node:
        try:
            with path.open("rb") as file:
                contents = file.read(self.most_bytes + 1)
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error.strerror}") from None
        self._check_size(path, contents)
        if not contents.strip():
            raise ValueError(f"{path} is empty; expected a {self.name} file")
        try:
            root = Node(json.loads(contents, object_pairs_hook=_without_repeats), path)
            json.dumps(root.value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{path} holds {error.object[error.start]!a}, which is half of a character") from None
        except RecursionError:
            raise ValueError(f"{path} is nested too deeply to be a {self.name} file") from None
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not text in UTF-8, UTF-16 or UTF-32: see byte {error.start}") from None
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if root.get("format", str) != self.name:
            raise root.child("format").fault(json.dumps(self.name))
        if not 1 <= root.get("version", int) <= self.version:
            raise root.child("version").fault(f"1 to {self.version}. A later one needs a newer numbakern")
        return root

    def write(self, path: Path, fields: dict[str, Any]) -> None:
        """Each member of a list at the top level gets a line, so that two files differ readably."""

        def spell(value: Any) -> str:
            if isinstance(value, list) and value:
                return "[\n  " + ",\n  ".join(json.dumps(item, allow_nan=False) for item in value) + "\n ]"
            return json.dumps(value, allow_nan=False)

        fields = {"format": self.name, "version": self.version} | fields
        contents = (
            "{\n" + ",\n".join(f' "{name}": {spell(value)}' for name, value in fields.items()) + "\n}\n"
        ).encode()
        self._check_size(path, contents)
        Path(os.path.realpath(path)).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, contents)

    def _check_size(self, path: Path, contents: bytes) -> None:
        if len(contents) > self.most_bytes:
            raise ValueError(f"{path} is over {self.most_bytes >> 20} MiB, the limit of a {self.name} file")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"an object has the field {name!r} twice")
        fields[name] = value
    return fields
