"""Reporting a bad argument that only the device can see. `runtime/status.py` is the host's half."""

from numbakern.base.launch import STATUS_BYTES
from numbakern.compiler.language import device, i64, instruction

_store_details = instruction("st.global.v2.b64 [$0], {$1, $2};", "l l l")
_store_flag = instruction("st.global.b64 [$0], $1;", "l l")


@device
def report(fault: int, value: int, limit: int) -> None:
    """Make the host raise the error that `program.fault` gave `fault` for, with these numbers in its message.

    Any number of threads may call it. They go on running, so they must still keep every access in bounds.
    """
    _store_details(fault, i64(value), i64(limit))
    _store_flag(fault & -STATUS_BYTES, fault)
