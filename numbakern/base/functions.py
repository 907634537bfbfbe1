"""Users' Python functions as values: equal when they would compile to the same code.

A `UserFunction` is a snapshot of all that a function reads from outside itself. The compiler reads only the snapshot,
and the digest describes all of it, so a cache key cannot miss what shaped the code.
"""

import builtins
import dis
import enum
import functools
import hashlib
import importlib
import re
import sys
from collections.abc import Mapping
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from numbakern.base.dtypes import DType
from numbakern.base.errors import CompileError
from numbakern.base.fifo_cache import FifoCache
from numbakern.base.launch import Fault

_LIBRARIES = ("builtins", "cmath", "math", "numba", "numpy", "operator", "_operator", "ml_dtypes")
"""Packages whose functions the compiler knows by name, and whose versions are in every cache key."""
_PLAIN = (bool, int, float, complex, str, bytes, range, slice, type(None), type(...))
_BUDGET = 50_000
"""Steps for one snapshot. Only a function that calls into a large library needs more, and that cannot be compiled."""
MISSING: Any = object()

_AT_LINE = "line {value} of your function "
FAULTS = {
    "index": Fault(IndexError, "your function reads or writes index {value}; expected one within the length {limit}"),
    "overflow": Fault(
        OverflowError,
        _AT_LINE + "makes an integer that does not fit its dtype, or 64 bits. Ask for a wider dtype, "
        "or make it wrap with a mask or a NumPy type, as in np.uint32(x).",
    ),
    "zero": Fault(ZeroDivisionError, _AT_LINE + "divides an integer by zero"),
    "power": Fault(ValueError, _AT_LINE + "needs an integer, but has a negative power. Make the base a float."),
    "shift": Fault(ValueError, _AT_LINE + "shifts by a negative count"),
    "nan": Fault(ValueError, _AT_LINE + "converts NaN to an integer"),
    "value": Fault(ValueError, _AT_LINE + "has a step of zero, an empty sequence or lengths that do not match"),
    "none": Fault(TypeError, _AT_LINE + "computes with None"),
    "unbound": Fault(UnboundLocalError, _AT_LINE + "reads a variable that has no value yet"),
}
"""What a user's function can raise as it runs, on any back end."""
FAULT_PARAMETER = "numbakern_fault_"
"""A kernel has one more parameter for each of `FAULTS` that it can report, named with this prefix."""


def faults_of(ptx: str) -> list[Fault]:
    """The arguments that a kernel with a user's function in it takes after its own."""
    return [FAULTS[name] for name in re.findall(rf"\.param \.u64 {FAULT_PARAMETER}(\w+)", ptx)]


class UserFunction:
    """A function that a user hands to an op, with the constants and helpers that it reads at this moment.

    Making one of a function that has not changed costs a few look-ups, even if it is a `lambda` that is made afresh.
    """

    name: str
    function: Any
    snapshot: "Snapshot"
    digest: str

    def __new__(cls, name: str, function: Any) -> "UserFunction":
        return current(name, function)

    def __reduce__(self) -> tuple[Any, ...]:
        return UserFunction, (self.name, self.function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunction) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<{self.function.__name__} {self.digest}>"

    def require_arguments(self, count: int) -> None:
        """Raise a `TypeError` unless the function can be called with `count` values."""
        if isinstance(self.function, FunctionType):
            most = self.function.__code__.co_argcount
            if not most - len(self.function.__defaults__ or ()) <= count <= most:
                raise TypeError(f"{self.name} takes {most} arguments; expected a function of {count}")

    def on_host(self, *arrays: Any) -> Any:
        """Apply the function to each element, on the CPU. The result has the first array's dtype, a float."""
        inputs = tuple(np.asarray(array).dtype.name for array in arrays)
        # As with a kernel's builder, the compiler is named and not imported, since it lies above this layer.
        host = importlib.import_module("numbakern.compiler.host")
        return host.apply(Signature(self, inputs, inputs[:1]), arrays)[0]


_known: FifoCache[tuple[Any, ...], UserFunction] = FifoCache(256)


def current(name: str, function: Any) -> UserFunction:
    """`UserFunction(name, function)`, by a shorter way."""
    plain = function if type(function) is FunctionType else unwrap(function)
    key: tuple[Any, ...]
    if type(plain) is FunctionType:
        key = name, id(plain.__code__), id(plain.__globals__), id(plain.__defaults__), id(plain.__kwdefaults__)
        if plain.__closure__:
            key += tuple(map(id, map(_contents, plain.__closure__)))
    elif callable(plain) and from_library(plain):
        key = name, id(plain)
    else:
        raise TypeError(f"{name} is {function!r}; expected a Python function, made by `def` or `lambda`")
    found = _known.get(key)
    if found is None or not found.snapshot.holds():
        found = object.__new__(UserFunction)
        found.name, found.function, found.snapshot = name, plain, Snapshot(name, plain)
        found.digest = hashlib.sha256(found.snapshot.text.encode()).hexdigest()[:32]
        _known.remember(key, found)
    return found


class Signature(NamedTuple):
    """A user's function of scalars, with the names of the dtypes that it is compiled for."""

    function: UserFunction
    inputs: tuple[Any, ...]
    """A dtype's name for an array's element, "np." before it for a NumPy scalar, "int" for a Python integer, or a tuple
    of these."""
    results: tuple[str, ...] = ()
    casts: bool = False
    """Whether integers wrap to fit the results, as with `astype`. If not, one that does not fit is a fault."""
    narrows: bool = False
    """Whether the function is not called, and an input that it has computed is only checked to fit the result."""
    shapes: tuple[Any, ...] = ()
    """If given, the scalars of each input and of the result make up an array of this shape, or a tuple of such."""


def input_dtype(name: str) -> DType:
    """Of one of a `Signature`'s inputs."""
    return np.dtype("int64" if name == "int" else name.removeprefix("np."))


class Snapshot:
    """What a function and its helpers can read: code, defaults, globals, cells, and attributes of what those hold."""

    def __init__(self, name: str, function: Any) -> None:
        self._attribute_names: set[str] = set()
        self._budget = _BUDGET
        try:
            self._walk(function)
            while self._grown:  # a helper may read attributes of what its caller passes to it
                self._walk(function)
        except RecursionError:
            raise CompileError(
                f"{name} reads too much from outside itself to be compiled; expected numbers, arrays, helpers of "
                "your own, and functions of `math` and NumPy"
            ) from None

    def _walk(self, function: Any) -> None:
        self._members: dict[int, dict[str, Any]] = {}
        self._owners: dict[int, tuple[int, Any]] = {}
        self._entries: list[tuple[Mapping[str, Any], str, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._contents: list[tuple[Any, Any]] = []
        self._grown = self._searched = False
        self.text = f"{self._describe(function)} {sys.version_info[:2]}"

    def get(self, owner: Any, name: str) -> Any:
        """What `owner` had under `name`, or `MISSING`. An array's or a list's contents are under the empty name."""
        return self._members.get(id(owner), {}).get(name, MISSING)

    def holds(self) -> bool:
        """Whether a snapshot that was taken now would be the same."""
        for scope, name, value in self._entries:
            if scope.get(name, MISSING) is not value:
                return False
        for owner, name, value in self._attributes:
            if getattr(owner, name, MISSING) is not value:
                return False
        for cell, value in self._cells:
            if _contents(cell) is not value:
                return False
        return not self._contents or all(_fingerprint(value) == before for value, before in self._contents)

    def _describe(self, value: Any) -> str:
        """Text that differs whenever the compiled code could, and is the same in every process."""
        kind = type(value)
        if value is MISSING:
            return "missing"
        if kind in _PLAIN or isinstance(value, np.dtype):
            return hex(value) if kind is int else repr(value)
        if isinstance(value, np.generic):
            return f"{value.dtype} {value.tobytes().hex()}"
        if kind in (tuple, frozenset):
            items = [self._describe(item) for item in value]
            return f"{kind.__name__}({', '.join(items if kind is tuple else sorted(items))})"
        if kind is CodeType:
            counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
            names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
            lines = value.co_firstlineno, value.co_linetable, value.co_exceptiontable
            return f"{value.co_code.hex()}{counts}{names}{lines}{self._describe(value.co_consts)}"
        if id(value) in self._members:
            return f"object {self._owners[id(value)][0]}"
        self._budget -= 1 + len(self._attribute_names) // 8
        if self._budget < 0:
            raise RecursionError
        members = self._members[id(value)] = {}
        self._owners[id(value)] = len(self._owners), value
        label = self._gather(value, members)
        described = (f"{name}: {self._describe(member)}" for name, member in members.items() if name)
        return f"{label}({', '.join(described)})"

    def _gather(self, value: Any, members: dict[str, Any]) -> str:
        """Fill in an object's members, and return what else tells it apart."""
        kind = type(value)
        if kind is list or isinstance(value, np.ndarray):
            self._contents.append((value, _fingerprint(value)))
            if kind is list:
                members[""] = tuple(value)
                return f"list {self._describe(members[''])}"
            members[""] = frozen = value.copy()
            contents = "" if frozen.dtype.hasobject else hashlib.sha256(frozen.tobytes()).hexdigest()
            return f"{kind.__name__} {frozen.dtype} {frozen.shape} {contents}"
        if is_device_array(value):
            return "device array"
        if isinstance(value, staticmethod | classmethod | property):
            members["function"] = value.fget if isinstance(value, property) else value.__func__
        elif unwrap(value) is not value:
            members["py_func"] = self._attribute(value, "py_func")
        elif from_library(value) and not isinstance(value, ModuleType):
            return f"{getattr(value, '__module__', '')} {getattr(value, '__qualname__', None) or value!r}"
        elif kind is FunctionType:
            self._gather_function(value, members)
        else:
            return self._gather_attributes(value, members)
        return kind.__name__

    def _gather_function(self, function: FunctionType, members: dict[str, Any]) -> None:
        for name in ("__code__", "__defaults__"):
            # `current` looks the outermost function up by these.
            members[name] = self._attribute(function, name) if len(self._owners) > 1 else getattr(function, name)
        loaded, attributes = _names(function.__code__)
        self._grown |= self._searched and not attributes <= self._attribute_names
        self._attribute_names |= attributes
        if function.__code__.co_kwonlyargcount:
            defaults = self._attribute(function, "__kwdefaults__") or {}
            members["__kwdefaults__"] = tuple((name, self._entry(defaults, name)) for name in defaults)
        for name in loaded:
            found = self._entry(function.__globals__, name)
            members[f"global {name}"] = vars(builtins).get(name, MISSING) if found is MISSING else found
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            members[f"cell {name}"] = _contents(cell)
            self._cells.append((cell, _contents(cell)))

    def _gather_attributes(self, owner: Any, members: dict[str, Any]) -> str:
        """Of a module, a class or an instance. They are read as they are stored, so none of the owner's code runs."""
        self._searched = True
        names, kind = sorted(self._attribute_names), type(owner)
        if isinstance(owner, ModuleType):
            scope, library = vars(owner), from_library(owner)
            for name in names:
                if library and callable(scope.get(name)) and from_library(scope[name]):
                    members[name] = scope[name]  # it is not watched, which keeps a repeated call short
                elif name in scope or not library:
                    members[name] = self._entry(scope, name)
            return f"module {owner.__name__}"
        classes = [each for each in (owner if isinstance(owner, type) else kind).__mro__ if not from_library(each)]
        scopes = [vars(each) for each in classes]
        if isinstance(owner, enum.EnumType):
            scopes.insert(0, owner.__members__)
        elif not isinstance(owner, type) and hasattr(owner, "__dict__"):
            scopes.insert(0, self._attribute(owner, "__dict__"))
        for name in names:
            found = next((item for scope in scopes if (item := self._entry(scope, name)) is not MISSING), MISSING)
            slot = isinstance(found, MemberDescriptorType) and not isinstance(owner, type)
            members[name] = self._attribute(owner, name) if slot else found
        if isinstance(owner, type):
            fields = getattr(owner, "_fields", None) if issubclass(owner, tuple) else None
            if fields is not None:
                members["__defaults__"] = self._attribute(owner.__new__, "__defaults__")
            return f"class {owner.__qualname__} {fields} {[each.__qualname__ for each in owner.__mro__]}"
        members["__class__"] = kind
        if isinstance(owner, enum.Enum):
            members |= {"name": owner._name_, "value": self._attribute(owner, "_value_")}
        plain = next((base for base in (int, float, complex, tuple) if isinstance(owner, base)), None)
        return self._describe(plain(owner)) if plain else "instance"

    def _entry(self, scope: Mapping[str, Any], name: str) -> Any:
        self._entries.append((scope, name, scope.get(name, MISSING)))
        return self._entries[-1][2]

    def _attribute(self, owner: Any, name: str) -> Any:
        self._attributes.append((owner, name, getattr(owner, name, MISSING)))
        return self._attributes[-1][2]


def _fingerprint(value: Any) -> Any:
    """Of what can change while staying the same object."""
    return list(map(id, value)) if type(value) is list else (value.shape, value.dtype, value.tobytes())


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def unwrap(value: Any) -> Any:
    """The function behind a `@cuda.jit`, `@njit` or `@nk.elementwise` one."""
    wrapper = callable(value) and str(type(value).__module__).partition(".")[0] in ("numba", "numbakern")
    return getattr(value, "py_func", value) if wrapper else value


def is_device_array(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__") or hasattr(type(value), "__cuda_array_interface__")


def from_library(value: Any) -> bool:
    """Whether it is a module, function or class that the compiler knows by name, if at all."""
    if isinstance(value, ModuleType):
        module = value.__name__
    elif isinstance(value, FunctionType):  # `functools.wraps` copies `__module__`
        module = value.__globals__.get("__name__", "")
    elif isinstance(value, type | BuiltinFunctionType):
        module = value.__module__
    else:
        module = type(value).__module__ if callable(value) or isinstance(value, np.finfo | np.iinfo) else ""
    return str(module).partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals, and the attributes, that the code or a function nested in it reads."""
    steps = list(dis.get_instructions(code))
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _names(constant)
            loaded.update(inner[0])
            attributes.update(inner[1])
    return tuple(sorted(loaded)), frozenset(attributes)
