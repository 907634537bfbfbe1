"""The last stage: codes for scales that are already in memory."""

from typing import Any

from numba import cuda

from numbakern.compiler.language import f32, i32, part, registers, u32, unrolled
from numbakern.compiler.parameters import F32, I32
from numbakern.quantization.decoder import Decoder
from numbakern.quantization.encoder import Encoder, Runs
from numbakern.quantization.plans import THREADS, SweepVariant
from numbakern.quantization.source import Dense, Divisor, Source
from numbakern.quantization.storage import Sweep


def build(variant: SweepVariant) -> Any:
    decoder, encoder, runs = Decoder(variant.decoding), Encoder(variant.decoding), variant.runs
    reader, sweep = Runs(variant.dtype, decoder.count, variant.whole), Sweep(decoder.count, runs, THREADS)

    @cuda.jit(launch_bounds=(THREADS, 1))
    def quantize_encode(x: Dense, to: Source, rows: I32, runs_across: Divisor, threshold: F32) -> None:
        words, scales = registers(runs * reader.words, u32), registers(runs * decoder.words, u32)
        values, start = registers(decoder.count, f32), sweep.start(runs_across)
        for run in unrolled(runs):
            row, column = sweep.locate(start, run, runs_across)
            row = min(row, i32(rows - 1))
            reader.fetch(part(words, run * reader.words), x, row, column, i32(to.columns - column))
            decoder.fetch_scales(part(scales, run * decoder.words), to, row, column)
        for run in unrolled(runs):
            reader.elements.unpack(values, part(words, run * reader.words))
            own = part(scales, run * decoder.words)
            for piece in unrolled(decoder.pieces):
                step, offset = decoder.affine(own, piece)[0], decoder.zero_point(own, piece)
                encoder.round(encoder, part(values, piece * decoder.piece), decoder.piece, step, offset, threshold)
            encoder.clamp(values, decoder.count)
            row, column = sweep.locate(start, run, runs_across)
            if row < rows:
                encoder.store(values, to.codes, to.columns, row, column)

    return quantize_encode
