"""One key, written again and again with a step near 2, makes the WY form's inverse ill-conditioned."""

import numpy as np
import pytest

import numbakern as nk
from tests.scans.linear_attention.models import some
from tests.support.checks import random, wide


def repeated_key(rng, model):
    key = rng.standard_normal(64)
    k = np.tile(key / np.linalg.norm(key), (1, 64, 8, 1)).astype(nk.bfloat16)
    q, v = random(rng, (2, 1, 64, 8, 64), nk.bfloat16)
    if model != "rwkv7":
        log_decay = np.zeros(k.shape if model == "kimi" else k.shape[:3], np.float32)
        gates = {"log_decay": log_decay, "beta": np.full((1, 64, 8), 1.9, np.float32)}
        return nk.gated_delta_rule, {"q": q, "k": k, "v": v} | gates
    removed = {"a": -k, "b": (1.9 * wide(k)).astype(nk.bfloat16)}
    return nk.rwkv7, {"r": q, "log_decay": np.zeros(k.shape, np.float32), "k": k, "v": v} | removed


@pytest.mark.parametrize("model", some(("delta", "kimi", "rwkv7"), "delta"))
def test_a_repeated_key_keeps_its_precision(backend, rng, model):
    op, given = repeated_key(rng, model)
    dy = random(rng, given["v"].shape, nk.bfloat16)
    with nk.options(backend="numpy"):
        want, pullback = nk.vjp(op, **{name: wide(x) for name, x in given.items()})
        wanted = pullback(wide(dy)) | {"y": want}
    y, pullback = nk.vjp(op, **given)
    found = pullback(dy) | {"y": y}
    errors = {name: np.linalg.norm(wide(found[name]) - x) / np.linalg.norm(x) for name, x in wanted.items()}
    errors["log_decay"] /= 3  # it is a running sum, which is allowed three times the error of the others
    assert errors["y"] < 0.018 and max(errors.values()) < 0.025, errors
