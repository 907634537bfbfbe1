"""Dequantization. A run is one 16-byte store, so that a warp writes whole lines."""

from typing import Any

from numba import cuda

from numbakern.compiler.language import f32, i32, i64, part, registers, u32, unrolled
from numbakern.compiler.parameters import I32
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.plans import THREADS, SweepVariant
from numbakern.quantization.source import Dense, Divisor, Source
from numbakern.quantization.storage import Sweep
from numbakern.tiles.elements import Elements


def build(variant: SweepVariant) -> Any:
    decoder, runs, whole = Decoder(variant.decoding), variant.runs, variant.whole
    writer, sweep = Elements(variant.dtype, decoder.count), Sweep(decoder.count, runs, THREADS)

    @cuda.jit(launch_bounds=(THREADS, 1))
    def dequantize(y: Dense, source: Source, rows: I32, runs_across: Divisor) -> None:
        words, values = registers(runs * decoder.words, u32), registers(decoder.count, f32)
        start = sweep.start(runs_across)
        for run in unrolled(runs):
            row, column = sweep.locate(start, run, runs_across)
            decoder.fetch(part(words, run * decoder.words), source, min(row, i32(rows - 1)), column)
        for run in unrolled(runs):
            row, column = sweep.locate(start, run, runs_across)
            decoder.decode(values, part(words, run * decoder.words), source, row, column)
            address = y.address + i64(row) * y.row_stride + i64(column) * writer.size
            if row < rows:
                if whole:
                    writer.store(address, values)
                else:
                    for i in unrolled(decoder.count):
                        if column + i < source.columns:
                            writer.write(address + i * writer.size, values[i])

    return dequantize
