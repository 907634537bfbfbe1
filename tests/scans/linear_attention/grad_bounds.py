"""How near the recurrences' gradients must be to those in float64."""

import numpy as np

from tests.scans.linear_attention.models import OPS, main_operand
from tests.support.checks import epsilon
from tests.support.gradients import check_against_numpy

_SUMMED = ("A", "log_decay", "angles", "dt", "dt_bias", "initial_state")
"""A decay's gradient, an angle's and a phase's are running sums of differences, which gather an interval's rounding."""


def rms_bounds(dtype):
    """By parameter, with `...` for the rest. A half type rounds the operands of several products in a row."""
    usual = epsilon(dtype) * (1.1 if np.dtype(dtype).itemsize == 2 else 16)
    return dict.fromkeys(_SUMMED, 3 * usual) | {...: usual}


def check(model, given, **keywords):
    rms = rms_bounds(main_operand(given).dtype)
    worst = {name: 25 * bound for name, bound in rms.items()}
    return check_against_numpy(OPS[model], **given, return_state=True, rms=rms, worst=worst, **keywords)
