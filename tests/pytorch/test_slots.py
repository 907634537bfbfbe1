"""The sequence ops on state slots, which are operators that change their state."""

import numpy as np
import pytest
import torch

import numbakern.torch as nkt
from tests.hardening.catalogue import BY_NAME, leaves, mapped
from tests.pytorch.test_every_op import Operators
from tests.scans.test_slots import NAMES, random_pool

pytestmark = pytest.mark.targets("numpy")
INDICES = [4, -1, 1]


def tensors_for(name, device):
    """The tokens of one step and a pool, as tensors; and the op's own result and pool after that step."""
    op = BY_NAME[name]
    arrays = op.inputs(np.float32, T=1)
    pool = random_pool(op, arrays)
    tensors = {key: torch.tensor(x, device=device) for key, x in arrays.items()}
    state = mapped(lambda part: torch.tensor(part, device=device), pool)
    return tensors, state, [op.function(**arrays, state=pool, state_indices=INDICES), *leaves(pool)]


def assert_equal(tensors, arrays):
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_allclose(tensor.cpu().numpy(), array, 1e-6, 1e-6, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_it_is_the_op_and_passes_pytorchs_checks(backend, device, name):
    tensors, state, want = tensors_for(name, device)
    with Operators() as operators:
        y = getattr(nkt, BY_NAME[name].function.__name__)(
            **tensors, state=state, state_indices=torch.tensor(INDICES, device=device)
        )
    assert_equal([y, *leaves(state)], want)
    assert all(part._version for part in leaves(state))
    if name in ("causal_conv1d", "rwkv8"):
        torch.library.opcheck(*operators.calls[0])


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["gated_delta_rule", "mamba3_scan"])
def test_a_graph_updates_one_layers_slots(backend, device, name, compiler, dynamic):
    function = getattr(nkt, name)

    def step(tensors, layers, indices):
        state = tuple(part[1] for part in layers)
        return 2 * function(**tensors, state=state if len(state) > 1 else state[0], state_indices=indices)

    tensors, state, (y, *want) = tensors_for(name, device)
    layers = [torch.stack([torch.zeros_like(part), part]) for part in leaves(state)]
    compiled = torch.compile(step, backend=compiler, fullgraph=True, dynamic=dynamic)
    got = compiled(tensors, layers, torch.tensor(INDICES, device=device))
    assert_equal([got, *(part[1] for part in layers)], [2 * y, *want])
    assert not any(part[0].any() for part in layers)


def test_it_has_no_gradient_and_takes_only_tensors(backend, device):
    tensors, state, _ = tensors_for("rwkv8", device)
    before = mapped(torch.clone, state)
    with pytest.raises(TypeError, match="state is Tensor; expected a tuple of 2 tensors"):
        nkt.rwkv8(**tensors, state=state.rho, state_indices=INDICES)
    tensors["v"].requires_grad_()
    with pytest.raises(ValueError, match="v requires a gradient, but rwkv8 with state= has none"):
        nkt.rwkv8(**tensors, state=state, state_indices=INDICES)
    assert all(map(torch.equal, state, before))
    with torch.no_grad():
        assert not nkt.rwkv8(**tensors, state=state, state_indices=INDICES).requires_grad
