"""The two NumPy functions that would lose data on an `Array`, and that no protocol lets it take over.

They only index their argument or ask for its values, so the calling frame is all that shows that one is running.
"""

import dis
import threading
from types import FrameType

from numpy.lib.stride_tricks import as_strided

from numbakern.runtime.array import Array

_swap = threading.local()


def refuse_as_strided(caller: FrameType | None) -> None:
    """`as_strided` would apply the `Array`'s strides to a copy on the host, and a write would reach only that."""
    if caller is not None and caller.f_code is as_strided.__code__:
        raise TypeError(
            "as_strided cannot view an Array; expected `sliding_window_view` or `np.broadcast_to`, "
            "which can, or `nk.asnumpy(x)`"
        )


def row_to_assign(caller: FrameType, target: Array, source: Array) -> Array:
    """What `x[i] = x[j]` writes, where both are rows of one array.

    NumPy's `shuffle` runs `x[i], x[j] = x[j], x[i]` on any array but its own, which loses a row, as rows are views.
    It is compiled, so its caller is found at a call and not at an assignment. The first half of such a swap keeps the
    row that it overwrites for the second.
    """
    code = caller.f_code
    if "shuffle" not in code.co_names or dis.opname[code.co_code[caller.f_lasti]] == "STORE_SUBSCR":
        return source
    addresses, overwritten = vars(_swap).pop("first_half", (None, None))
    if addresses == (source._address, target._address):
        return overwritten
    _swap.first_half = (target._address, source._address), target.copy()
    return source
