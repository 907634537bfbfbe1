"""Addresses in a `Stream`, for kernels."""

from numbakern.compiler.language import device
from numbakern.ptx.arithmetic import mad_wide
from numbakern.scans.streams import Stream


@device
def origin(stream: Stream, batch: int, token: int, head: int, channel: int) -> int:
    """The address of one element."""
    row = mad_wide(stream.address + batch * stream.batch, token, stream.time)
    return row + head * stream.head + channel * stream.channel
