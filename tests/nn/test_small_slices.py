"""Plans for a MIG slice, on which only small clusters fit."""

import dataclasses

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.hardware import H100
from numbakern.call.explain import program_of


def untouched(*shape):
    return np.empty(shape, nk.bfloat16)


@pytest.mark.parametrize("most", [1, 2, 4, 8])
def test_no_cluster_is_larger_than_fits(most):
    card = dataclasses.replace(H100, multiprocessors=16, max_cluster=most)
    calls = [(op, untouched(64, 2**bits)) for op in (nk.softmax, nk.layer_norm) for bits in range(14, 20)]
    calls += [(nk.linear, untouched(m, 4096), untouched(n, 4096)) for m in (64, 512, 4096) for n in (256, 4096)]
    clusters = set()
    for op, *arguments in calls:
        program = program_of(op, arguments, {}, card)
        clusters |= {launch.geometry.cluster for launch in program.launches}
        for choice in program.choices:  # what a tuned table may pick instead
            for config in choice.kernel.valid(choice.problem, card):
                clusters.add(config.splits if choice.kernel.name == "cluster" else getattr(config, "cluster", 1))
    assert max(clusters) == most
