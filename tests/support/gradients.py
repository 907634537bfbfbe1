"""Checks of `nk.vjp`: against central differences, and a back end against the definitions in float64.

Each takes an op and its arguments as the op does, on the host, and returns the gradients that it checked. A result,
and a state, may be a tuple. Each part of a result gets a seeded cotangent; with `only_dy`, only the first part does.
"""

import inspect

import numpy as np

import numbakern as nk
from numbakern.autodiff.shaping import map_leaves
from numbakern.base.trees import present
from tests.support.checks import assert_close, random, wide


def check_differences(op, *args, expect=None, only_dy=False, step=1e-6, tolerance=1e-6, **kwargs):
    """Each gradient's products with two seeded directions are the op's slopes along them, in float64.

    It runs on the back end in force. `expect` names the gradients that must be returned.
    """
    rng = np.random.default_rng(1)
    arguments = _widened(_by_name(op, args, kwargs))
    result, pullback = nk.vjp(op, **arguments)
    cotangents = _cotangents(rng, result, only_dy)
    gradients = pullback(*cotangents)
    _check_forms(gradients, arguments, expect)

    def moved(name, leaf, offset):
        value = map_leaves(lambda other: other + offset if other is leaf else other, arguments[name])
        return present(op(**arguments | {name: value}))

    for name, gradient in gradients.items():
        for part, (leaf, found) in enumerate(zip(present(arguments[name]), present(gradient), strict=True)):
            for _ in range(2):
                direction = random(rng, leaf.shape, leaf.dtype)
                after, before = moved(name, leaf, step * direction), moved(name, leaf, -step * direction)
                slope = size = 0.0
                for weight, high, low in zip(present(cotangents), after, before, strict=False):
                    with np.errstate(invalid="ignore"):  # an infinite result that stays so has no slope
                        terms = np.conj(weight) * np.where(high == low, 0, high - low) / (2 * step)
                    slope, size = slope + terms.sum().real, size + np.linalg.norm(terms)
                claimed = np.vdot(found, direction).real
                assert abs(claimed - slope) <= tolerance * size + 1e-14 / step, (name, part, claimed, slope)
    return gradients


def check_against_numpy(op, *args, rms, worst=None, expect=None, only_dy=False, deterministic=True, **kwargs):
    """The gradients of the back end in force, in the arguments' dtypes, are near the `numpy` one's in float64.

    `rms` and `worst` are those of `assert_close`. Each is a number, or a dict by parameter with `...` for the rest.
    """
    arguments = _by_name(op, args, kwargs)
    result, pullback = nk.vjp(op, **arguments)
    cotangents = _cotangents(np.random.default_rng(1), result, only_dy)
    gradients = pullback(*cotangents, deterministic=deterministic)
    _check_forms(gradients, arguments, expect)
    with nk.options(backend="numpy"):
        wanted = nk.vjp(op, **_widened(arguments))[1](*map_leaves(wide, cotangents))
    assert gradients.keys() == wanted.keys()
    for name, gradient in gradients.items():
        bounds = [bound.get(name, bound.get(...)) if isinstance(bound, dict) else bound for bound in (rms, worst)]
        for part, (got, want) in enumerate(zip(present(gradient), present(wanted[name]), strict=True)):
            try:
                assert_close(got, want, *bounds)
            except AssertionError as error:
                error.add_note(f"in the gradient of {name}, part {part}")
                raise
    return gradients


def _by_name(op, args, kwargs):
    return dict(inspect.signature(op).bind(*args, **kwargs).arguments)


def _widened(arguments):
    def widen(value):
        return wide(value) if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fcV" else value

    return {name: None if name == "out_dtype" else map_leaves(widen, value) for name, value in arguments.items()}


def _cotangents(rng, result, only_dy):
    parts = result if isinstance(result, tuple) else (result,)
    return map_leaves(lambda leaf: random(rng, leaf.shape, leaf.dtype), tuple(parts[:1] if only_dy else parts))


def _check_forms(gradients, arguments, expect):
    assert gradients
    assert expect is None or set(gradients) == set(expect)
    for name, gradient in gradients.items():
        forms = [[(leaf.shape, leaf.dtype) for leaf in present(tree)] for tree in (gradient, arguments[name])]
        assert forms[0] == forms[1], name
