"""NumPy's functions and `ndarray`'s methods on an `Array`, as definitions that only call ops.

Each module registers its own, by `protocols.implements` and `array.register`. `arrays.protocols` imports this package
at the first call of a NumPy function, or the first use of a method that `Array` lacks until then.
"""

import importlib
import pkgutil

from numbakern.arrays import protocols

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
protocols.drop_placeholders()
