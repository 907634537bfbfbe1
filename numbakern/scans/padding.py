"""Checking `cu_seqlens`, and zeroing the tokens after its last border in several arrays at once."""

from typing import Annotated, Any

from numba import cuda

from numbakern.compiler.language import unrolled
from numbakern.scans.sequences import MOST_PADDED, PADDING_THREADS, Packing, Rows
from numbakern.scans.spans import check_and_pad, zero_padding


def build(_: None) -> Any:
    @cuda.jit(launch_bounds=PADDING_THREADS)
    def pad_tokens(packing: Packing, arrays: Annotated[tuple[Rows, ...], (Rows,) * MOST_PADDED]) -> None:
        check_and_pad(packing)
        for i in unrolled(MOST_PADDED):
            zero_padding(packing, arrays[i])

    return pad_tokens
