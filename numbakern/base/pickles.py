"""Opening pickles that name a class by a module in which it does not lie."""

import sys
from types import ModuleType


def unpickles_from(module: str, cls: type) -> None:
    """Let `pickle` find `cls` in `module`, whose parent package need not exist either. It holds nothing else."""
    parent = module.rpartition(".")[0]
    sys.modules.setdefault(parent, ModuleType(parent))
    setattr(sys.modules.setdefault(module, ModuleType(module)), cls.__name__, cls)
