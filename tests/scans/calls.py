"""What the scans' gradient tests share."""

import numpy as np

import numbakern as nk
from numbakern.base import options
from numbakern.bench.dry_run import dry_run_device
from tests.scans.sequence_ops import with_random_state
from tests.support.checks import epsilon
from tests.support.gradients import check_against_numpy


def op_of(model):
    return getattr(nk, model.__name__)


def carried(rng, model, given, boundaries=None):
    """With a state before and after, and packed if there are `boundaries`."""
    packing = {} if boundaries is None else {"cu_seqlens": np.array(boundaries)}
    return with_random_state(rng, model, given | packing) | {"return_state": True}


def check(model, given, roundings=12, op=None, half_roundings=1):
    """The gradients may be off by so many roundings of the main operand's dtype."""
    main = given.get("x", given.get("q")).dtype
    if main == np.float64:
        given = {name: _as_float64(value) for name, value in given.items()}
    rms = epsilon(main) * (half_roundings / 2 if main.itemsize == 2 else roundings)
    return check_against_numpy(op or op_of(model), rms=rms, worst=40 * rms, **given)


def _as_float64(value):
    if isinstance(value, tuple):
        return tuple(map(_as_float64, value))
    return value.astype(np.float64) if isinstance(value, np.ndarray) and value.dtype.kind == "f" else value


def backward_programs(hardware, op, given):
    """What a pullback would launch on a card that need not be present. Arrays may be given as (shape, dtype)."""
    stage = dry_run_device(hardware)
    with options.override(backend=stage.backend):
        arrays = {name: nk.empty(value[0], dtype=value[1]) for name, value in given.items() if type(value) is tuple}
        y, pullback = nk.vjp(op, **given | arrays)
        stage.programs = []
        pullback(y)
    return stage.programs
