"""Dequantization, as an elementwise kernel:

    y[r, c] = level(code[r, c]) * scale[group(r, c)] + minimum[group(r, c)]

A thread takes a few vectors, a block's width apart. Each is one 16-byte store, so that a warp writes whole lines.
"""

from typing import Any

from numba import cuda

from numbakern.compiler.language import at, f32, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32, FastDivmod, Tensor1
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.params import QTensor
from numbakern.quantization.plans import THREADS, ElementwiseTraits
from numbakern.quantization.storage import ThreadMap
from numbakern.tiles.elements import Elements


def build(traits: ElementwiseTraits) -> Any:
    decoder, vectors, vectorized = Decoder(traits.codes), traits.vectors, traits.vectorized
    output, thread_map = Elements(traits.dtype, decoder.vec_size), ThreadMap(decoder.vec_size, vectors, THREADS)

    @cuda.jit(launch_bounds=(THREADS, 1))
    def dequantize(dense: Tensor1, q: QTensor, rows: I32, row_vectors: FastDivmod) -> None:
        words, values = registers(vectors * decoder.words, u32), registers(decoder.vec_size, f32)
        start = thread_map.start(row_vectors)

        # Issue every load of codes and scales
        for v in unrolled(vectors):
            row, column = thread_map.locate(start, v, row_vectors)
            decoder.fetch(part(words, v * decoder.words), q, min(row, i32(rows - 1)), column)

        # Dequantize and store
        for v in unrolled(vectors):
            row, column = thread_map.locate(start, v, row_vectors)
            decoder.decode(values, part(words, v * decoder.words), q, column)
            address = at(dense, row) + i64(column) * output.size
            if row < rows:
                if vectorized:
                    output.store(address, values)
                else:
                    for i in unrolled(decoder.vec_size):
                        if column + i < q.columns:
                            output.write(address + i * output.size, values[i])

    return dequantize
