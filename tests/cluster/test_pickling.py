"""Whatever a task may hold can be sent to a worker."""

import inspect
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

import numbakern as nk
from numbakern import pickles
from tests.support.processes import run_python

pytestmark = pytest.mark.targets("numpy", gpu=False)


def test_every_public_function_pickles(backend):
    functions = [getattr(nk, name) for name in nk.__all__ if inspect.isfunction(getattr(nk, name))]
    assert nk.matmul in functions and pickle.loads(pickle.dumps(functions)) == functions


def test_states_pickle(backend):
    q = nk.asarray(np.ones((1, 2, 1, 3)))
    state = nk.rwkv8(q, q, np.ones((1, 3)), return_state=True)[1]
    again = pickle.loads(pickle.dumps(state))
    assert type(again) is type(state) and type(again.n) is nk.Array and nk.asnumpy(again.n).tolist() == [[[2, 2, 2]]]


def test_a_scripts_own_ops_pickle_after_they_have_run(backend):
    code = """
import pickle, cloudpickle, numpy as np, numbakern as nk

@nk.elementwise(dtype="f4")
def doubled(x):
    return 2 * x

@nk.kernel
def clear(x):
    x[0] = 0

doubled(np.ones(1))
ops = doubled, clear, nk.cuda_kernel("source", "name")
sent = [pickle.loads(pickle.dumps(ops)), cloudpickle.dumps(ops)]
del doubled, clear  # as on a worker, which has not run this script
for op, *kernels in sent[0], pickle.loads(sent[1]):
    print(repr(op(np.ones(1))[0]), *(kernel.name for kernel in kernels))
"""
    pytest.importorskip("cloudpickle")
    assert run_python(code, NUMBAKERN_BACKEND="numpy").stdout == "np.float32(2.0) clear name\n" * 2


def test_what_the_first_release_pickled_opens_in_a_new_process():
    """The file holds every public name, an array, a quantized one, and each kind of state and result."""
    code = f"""
import pickle
stored = pickle.load(open({str(Path(__file__).parent / "data/first_release.pickle")!r}, "rb"))
import numbakern as nk
assert all(value is getattr(nk, name) for name, value in stored["names"].items())
assert all(value is getattr(nk.bench, name) for name, value in stored["bench"].items())
assert stored["topk"].indices.tolist() == [3, 2] and nk.asnumpy(stored["array"]).all()
assert abs(nk.dequantize(stored["quantized"]) - 1).max() < 1e-3
print(stored["mamba3"].matrix.shape, stored["rwkv8"].n.shape)
"""
    assert run_python(code, NUMBAKERN_BACKEND="numpy").stdout == "(1, 1, 4, 4) (1, 1, 4)\n"


def test_a_pickle_names_no_file_that_may_move():
    functions = [value for value in map(vars(nk).get, nk.__all__) if inspect.isfunction(value)]
    stored = pickle.dumps([*functions, *pickles._RESULTS.values()], 2)
    modules = {name.split()[0] for op, name, _ in pickletools.genops(stored) if op.name == "GLOBAL"}
    assert modules == {"numbakern", "numbakern.pickles"}
