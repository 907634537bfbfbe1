"""The shared memory of the pass by keys, and the checkpoints' layout, which plans and code must agree on."""

from dataclasses import dataclass
from functools import cached_property

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.base.shared_layout import padded_pitch
from numbakern.scans.chunked.layout import CHUNK, MATRIX_BYTES, offsets
from numbakern.scans.recurrent.problem import Form

WARP_KEYS = 16
"""Columns of the state that one warp holds."""
GROUP_PAIRS = 32
"""Pairs of keys that one warp rotates at a time."""
VECTOR_BYTES = 4 * CHUNK
"""Of a float32 for each token of a chunk."""


def planes(dtype: DType) -> int:
    """A checkpoint is bfloat16, for its range. Beside float16 operands, a second plane holds what the first lost."""
    return 2 if dtype == dtypes.FLOAT16 else 1


@dataclass(frozen=True)
class SpanLayout:
    """A block has `stages` spans of `chunks` chunks in shared memory, and at least as many `warps` as chunks."""

    form: Form
    values: int
    """Padded."""
    warps: int
    chunks: int
    stages: int
    carries: bool
    """Whether a block keeps the state from span to span. If not, each span is a segment."""
    blocks: int
    """That share a multiprocessor, at the least. It caps the registers."""
    staged_decay: bool = False
    """Whether the gradient of each key's decay has the dtype and alignment of the others."""
    crews: int = 1
    """Of `warps` each. With two, the sweeps run side by side."""
    pairs: int = 0
    """Of a block's keys, that it rotates itself. They are whole groups."""

    @property
    def threads(self) -> int:
        return 32 * self.warps * self.crews

    @property
    def keys(self) -> int:
        return WARP_KEYS * self.warps

    @cached_property
    def table(self) -> dict[str, int]:
        """What is prepared for one chunk: the offset of each part, and of the `"end"`."""
        form = self.form
        gates = dict.fromkeys(("since", "until", "written", "weight", "lasting"), VECTOR_BYTES * (not form.keyed_decay))
        matrices = (1 + form.corrects) * (1 + form.rwkv)
        return offsets(matrices=MATRIX_BYTES * matrices, diagonals=VECTOR_BYTES * (1 + form.rwkv), **gates)

    @cached_property
    def stage(self) -> dict[str, int]:
        form, tokens = self.form, CHUNK * self.chunks
        keys, values = (tokens * padded_pitch(columns, 2) for columns in (self.keys, self.values))
        return offsets(
            q=keys,
            k=keys,
            a=keys * form.rwkv,
            b=keys * form.rwkv,
            log_decay=tokens * padded_pitch(self.keys, form.type_of("log_decay").itemsize) * form.keyed_decay,
            v=values,
            dy=values,
            u=values * form.rwkv,
            du=values * form.corrects,
            tables=self.chunks * self.table["end"],
        )

    @cached_property
    def own(self) -> dict[str, int]:
        """Each warp's, or that of the two which have the same keys."""
        form = self.form
        return offsets(
            outgoing=self.crews * MATRIX_BYTES,
            kept=self.chunks * MATRIX_BYTES * (form.keyed_decay + form.corrects),
            sums=self.chunks * VECTOR_BYTES * (2 + form.rotates) * (not form.keyed_decay),
            anchor=16,
        )

    @cached_property
    def turning(self) -> dict[str, int]:
        """Each chunk's, where there are `pairs`. The twists of the state come after the last."""
        keys = CHUNK * padded_pitch(2 * self.pairs, 2)
        angles = CHUNK * padded_pitch(self.pairs, self.form.type_of("angles").itemsize)
        return offsets(
            dq=keys, dk=keys, angles=angles, steps=VECTOR_BYTES, phases=4 * self.pairs, twists=4 * self.pairs
        )

    @property
    def shared_bytes(self) -> int:
        turning = self.chunks * self.turning["end"] + 4 * self.pairs if self.pairs else 0
        return self.stages * self.stage["end"] + self.warps * self.own["end"] + turning
