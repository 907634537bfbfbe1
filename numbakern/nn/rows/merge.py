"""Between the two passes over long rows: one team combines the summaries of each row's pieces."""

from typing import Any

from numba import cuda

from numbakern.compiler.parameters import Address
from numbakern.nn.rows.plans import MergeVariant
from numbakern.nn.rows.statistics import Extent, statistic_for
from numbakern.tiles.teams import Teams, place


def build(variant: MergeVariant) -> Any:
    statistic = statistic_for(variant.formula, variant.computed)

    @cuda.jit
    def merge_summaries(summaries: Address, merged: Address, extent: Extent, teams: Teams) -> None:
        team, member = place(teams)
        row = cuda.blockIdx.x * teams.per_block + team
        first = min(row, extent.rows - 1) * extent.pieces
        whole = statistic.merge(summaries + first * statistic.summaries.nbytes, extent, teams)
        if member == 0 and row < extent.rows:
            statistic.write(merged, row, whole)

    return merge_summaries
