"""The chunked kernel's shared memory, which its plan and its code must agree on."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from numbakern.base.shared_layout import padded_pitch
from numbakern.scans.recurrent.problem import Form

CHUNK = 16
"""Tokens in a chunk: the depth of one `mma.sync`."""
WARP_ROWS = 16
"""Rows of the state that one warp holds."""
MATRIX_BYTES = CHUNK * CHUNK * 2
SOLVER_PITCH = 4 * CHUNK + 16


@dataclass(frozen=True)
class Layout:
    """A block has `chunks` warps that each prepare one chunk at a turn, and `row_warps` that hold the state.

    Each preparing warp has a slot in each of `stages` stages, and a workspace.
    """

    form: Form
    keys: int
    """Padded, as `pairs` is."""
    pairs: int
    row_warps: int
    chunks: int
    stages: int

    @property
    def rows(self) -> int:
        return WARP_ROWS * self.row_warps

    @property
    def threads(self) -> int:
        return 32 * (self.chunks + self.row_warps)

    @property
    def sums_pitch(self) -> int:
        return padded_pitch(self.keys, 4, transposed=True)

    @cached_property
    def slot(self) -> dict[str, int]:
        """The offset of each part, and of the `"end"`."""
        form = self.form
        keys, values = (CHUNK * padded_pitch(columns, 2) for columns in (self.keys, self.rows))
        return offsets(
            q=keys * form.outputs,
            k=keys,
            a=keys * form.rwkv,
            b=keys * form.rwkv,
            v=values,
            z=values * form.gated,
            log_decay=CHUNK * padded_pitch(self.keys, form.type_of("log_decay").itemsize) if form.keyed_decay else 0,
            angles=CHUNK * padded_pitch(self.pairs, form.type_of("angles").itemsize) if form.rotates else 0,
            qk=MATRIX_BYTES * form.outputs,
            qb=MATRIX_BYTES * (form.rwkv and form.outputs),
            ak=MATRIX_BYTES * form.rwkv,
            inverse=2 * MATRIX_BYTES * form.corrects,
            decays=4 * (self.keys if form.keyed_decay else CHUNK),
            weights=4 * CHUNK * (not form.keyed_decay),
        )

    @cached_property
    def workspace(self) -> dict[str, int]:
        return offsets(
            solver=CHUNK * SOLVER_PITCH * self.form.corrects,
            sums=(CHUNK + 1) * self.sums_pitch * self.form.keyed_decay,
            turned=4 * self.pairs,
        )

    @property
    def shared_bytes(self) -> int:
        return self.chunks * (self.stages * self.slot["end"] + self.workspace["end"])


def offsets(**sizes: int) -> dict[str, int]:
    return dict(zip((*sizes, "end"), accumulate(sizes.values(), initial=0), strict=True))
