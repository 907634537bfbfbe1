"""Scientific work in float64: filter a recording, and fit one set of its channels to another. SciPy checks both.

    python examples/signal_analysis.py [--samples 200000] [--channels 32]

It needs SciPy, which designs the filter too.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg, signal

import numbakern as nk

TOLERANCE = 1e-11


def iir_filter(numerator: Any, denominator: Any, x: nk.Array) -> nk.Array:
    """`scipy.signal.lfilter` along axis 0 of `x`, (time, channels), for a real filter whose poles are distinct.

    By partial fractions the filter is a sum of first-order ones, `h = pole * h + x`, and those are parallel scans.
    """
    residues, poles, direct = signal.residuez(numerator, denominator)
    inputs = nk.asarray(residues)[:, None, None] * x
    modes = nk.linear_recurrence(nk.asarray(poles)[:, None, None], inputs, axis=1)  # (poles, time, channels)
    y = nk.sum(modes, axis=0).view(np.float64)[:, ::2].copy()  # the real part
    for delay, tap in enumerate(direct.real):
        y[delay:] += float(tap) * x[: len(x) - delay]
    return y


def least_squares(x: nk.Array, y: nk.Array) -> Any:
    """The matrix that best maps the rows of `x` to those of `y`. Only two small products leave the device."""
    return linalg.solve(nk.asnumpy(x.T @ x), nk.asnumpy(x.T @ y), assume_a="pos")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=200_000)
    parser.add_argument("--channels", type=int, default=32)
    arguments = parser.parse_args(argv)
    recording = np.random.default_rng(0).standard_normal((arguments.samples, arguments.channels))
    low_pass = signal.butter(4, 0.2)

    # Every fourth sample, and the even channels against the odd ones: strided views, with no copy by the caller.
    even, odd = np.s_[::4, 0::2], np.s_[::4, 1::2]
    filtered = iir_filter(*low_pass, nk.asarray(recording))
    fit = least_squares(filtered[even], filtered[odd])

    expected = signal.lfilter(*low_pass, recording, axis=0)
    checks = {"filter": (nk.asnumpy(filtered), expected), "fit": (fit, linalg.lstsq(expected[even], expected[odd])[0])}
    for name, (got, want) in checks.items():
        error = np.abs(got - want).max() / np.abs(want).max()
        print(f"{name} on {nk.backend()}: relative error {error:.1e} against SciPy")
        if not error < TOLERANCE:
            raise SystemExit("That is more than float64's rounding explains.")


if __name__ == "__main__":
    main()
