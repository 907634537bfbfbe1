"""Addresses in a `Stream`, for kernels."""

from numbakern.compiler.language import device, i64
from numbakern.scans.streams import Stream


@device
def origin(stream: Stream, batch: int, token: int, head: int, channel: int) -> int:
    """The address of one element."""
    row = stream.address + batch * stream.batch + i64(token) * i64(stream.time)
    return row + head * stream.head + channel * stream.channel
