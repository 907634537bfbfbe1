"""The names by which tuned tables know problems and configs. They stay when modules, classes and fields are renamed."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

Class = TypeVar("Class", bound=type)

_NO_DEFAULT = object()


class _Declaration(NamedTuple):
    problem: str | None = None
    fields: Mapping[str, str] = {}
    strings: Mapping[str, str] = {}


class Leaf(NamedTuple):
    """One scalar of a problem or config."""

    id: str
    value: Any
    at_default: bool


def stable_ids(
    problem: str | None = None, strings: Mapping[str, str] | None = None, /, **fields: str
) -> Callable[[Class], Class]:
    """Declare the ids of a dataclass or named tuple. It goes above `@dataclass`.

    `problem` is the id of a class that is dispatched on. A field's id is its name, unless it is given as `name="id"`.
    It is joined by a dot to the id of the field that holds the class, unless it starts with `/`, so a field can move
    between classes. `strings` gives the ids of strings that occur as values, where they differ from the strings.
    """

    def declare(cls: Class) -> Class:
        for name, id in fields.items():
            if name not in _defaults(cls):
                raise TypeError(
                    f"@stable_ids of {cls.__qualname__} has {name}={id!r}, and there is no field {name}. If it was "
                    f"renamed, write NEW_NAME={id!r}, or nothing if the new name is {id}"
                )
        cls._stable_ids = _Declaration(problem, fields, strings or {})  # type: ignore[attr-defined]
        return cls

    return declare


def problem_id(problem: Any) -> str:
    """A class that declares none is known by its module and name. A subclass is another kind of problem."""
    kind = type(problem)
    return _declared(kind).problem or f"{kind.__module__}.{kind.__qualname__}"


def leaves(value: Any, id: str = "", at_default: bool = False, strings: Mapping[str, str] = {}) -> Iterator[Leaf]:
    """The scalars in nested dataclasses and tuples."""
    if (dataclasses.is_dataclass(value) and not isinstance(value, type)) or hasattr(value, "_fields"):
        declarations = [_declared(kind) for kind in reversed(type(value).__mro__)]
        ids = {name: own for each in declarations for name, own in each.fields.items()}
        strings = {**strings, **{text: own for each in declarations for text, own in each.strings.items()}}
        for name, default in _defaults(type(value)).items():
            member, own = getattr(value, name), ids.get(name, name)
            # The types are compared first, as NumPy takes None for float64.
            unset = at_default or (type(member) is type(default) and member == default)
            yield from leaves(member, own[1:] if own.startswith("/") else f"{id}.{own}".strip("."), unset, strings)
    elif isinstance(value, tuple):
        for index, member in enumerate(value):
            yield from leaves(member, f"{id}.{index}".lstrip("."), at_default, strings)
    else:
        yield Leaf(id, value if isinstance(value, int | None) else strings.get(str(value), str(value)), at_default)


def _declared(kind: type) -> _Declaration:
    return vars(kind).get("_stable_ids", _Declaration())


def _defaults(kind: Any) -> dict[str, Any]:
    """Every field's name, with its default."""
    if dataclasses.is_dataclass(kind):
        return {field.name: field.default for field in dataclasses.fields(kind)}
    return {name: kind._field_defaults.get(name, _NO_DEFAULT) for name in kind._fields}
