"""How host code names a kernel without importing it, and Numba with it."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Generic, TypeVar

Config = TypeVar("Config")


@dataclass(frozen=True, init=False)
class KernelRef(Generic[Config]):
    """A reference to the function that builds a `@cuda.jit` kernel from a config. Declare one for each kernel:

        if TYPE_CHECKING:
            import numbakern.gemm.dense.wgmma

        _GEMM_WGMMA = KernelRef("gemm_wgmma", lambda: numbakern.gemm.dense.wgmma.build)

    mypy and editors follow the lambda, and check each launch's config against the builder's parameter. At run time
    only its dotted name is read.
    """

    id: str
    """It names the kernel in `nk.explain`, profiles, snapshots and asv's series, so it stays when the file moves."""
    module: str
    function: str

    def __init__(self, id: str, builder: Callable[[], Callable[[Config], Any]]) -> None:
        code = builder.__code__
        package = code.co_names[0]
        module, _, function = FunctionType(code, {package: _DottedName(package)})().__dotted__.rpartition(".")
        vars(self).update(id=id, module=module, function=function)

    def build(self, config: Config) -> Any:
        """Import the builder and call it. The kernel takes the id as its name."""
        kernel = getattr(importlib.import_module(self.module), self.function)(config)
        kernel.py_func.__name__ = self.id
        return kernel


class _DottedName:
    """Stands in for a package, and notes the attributes that are taken of it."""

    def __init__(self, dotted: str) -> None:
        self.__dotted__ = dotted

    def __getattr__(self, name: str) -> "_DottedName":
        return _DottedName(f"{self.__dotted__}.{name}")
