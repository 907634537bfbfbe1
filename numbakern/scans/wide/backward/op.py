"""The backward pass of `recurrent_attention`, `dense_causal_attention` and `rwkv8`, as one op."""

from typing import Any

from numbakern.base import dtypes
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import Spec, View
from numbakern.scans.sequence_op import record_no_tokens, sequence_op
from numbakern.scans.tokens import walkable
from numbakern.scans.varlen import make_varlen, record_padding
from numbakern.scans.wide.backward import reference
from numbakern.scans.wide.backward.plans.common import finish, shares_for
from numbakern.scans.wide.backward.plans.problem import GradientProblem, Operands
from numbakern.scans.wide.backward.plans.quadratic import Panels, Triangle
from numbakern.scans.wide.backward.plans.recurrent import Recurrent
from numbakern.scans.wide.backward.reference import Gradients
from numbakern.scans.wide.plans import problem as forward
from numbakern.scans.wide.plans.normalizers import record_readers

Optional = View | None

KERNELS = (Triangle(), Panels(), Recurrent())
"""In order of preference. They have the names of the forward kernels, and take the same problems."""


def _check(
    dy: View,
    drho: Optional,
    dn: Optional,
    q: View,
    v: View,
    decay: Optional,
    rho: Optional,
    n: Optional,
    cu_seqlens: Optional,
    derives: bool,
    **_: Any,
) -> Gradients:
    working = dtypes.computed_as(dy.dtype)
    constants = (view and Spec(view.shape, working) for view in (decay if derives else None, rho, n))
    return Gradients(Spec(q.shape, dy.dtype), Spec(v.shape, dy.dtype), *constants)


def _lower(
    program: Program, found: Gradients, dy: View, *views: Any, eps: float | None, dense: bool, **_: bool
) -> None:
    drho, dn, q, v, decay, rho, n, cu_seqlens = views
    working, varlen = dtypes.computed_as(dy.dtype), make_varlen(program, dy.shape[0], dy.shape[1], cu_seqlens)
    drho, dn, decay, rho, n = (view and copies.contiguous(program, view, working) for view in (drho, dn, decay, rho, n))
    dy, v = walkable(program, dy), walkable(program, v, dy.dtype).broadcast_to(dy.shape)
    q = walkable(program, q, dy.dtype if eps is None else working)
    given = forward.Operands(dy, q, None, v, decay, rho, None, varlen)
    if eps is not None:
        given = given._replace(readers=record_readers(program, given, n, None, eps))
    operands = Operands(given, drho, n, dn, eps or 0.0, found)
    problem = GradientProblem.for_operands(operands, dense)
    if dy.size and q.size:
        program.dispatch(KERNELS[:2] if dense else KERNELS, problem, operands)
    else:  # nothing passes through ρ, though it may still do so through n
        zeros = [program.scratch(q.shape, working) for _ in range(2)] if problem.normalised else [found.q] * 2
        shares = shares_for(program, problem, 0)
        record_no_tokens(program, (*zeros, found.v, found.rho), found.rho, drho)
        finish(program, problem, operands, zeros[0], zeros[1], shares)
    record_padding(program, varlen, found.q, found.v)


wide_gradients = sequence_op(
    "the gradient of a wide-key op",
    ("dy", "drho?", "dn?", "q", "v", "decay?", "rho?", "n?", "cu_seqlens?"),
    _check,
    reference.gradients,
    _lower,
)
"""It takes arguments that the forward op has checked. `eps` is None for BDH, and `derives` asks for the decay's."""
