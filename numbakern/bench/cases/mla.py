"""Latent attention's decoding, in bfloat16 on shuffled pages, beside FlashInfer. A shape is sequences x keys."""

from collections.abc import Callable
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.bench import State, Target, benchmark
from numbakern.bench.peers import to_torch

_LATENT, _ROTARY, _PAGE_SIZE, _SCALE = 512, 64, 64, 192**-0.5
_TOLERANCE = 5e-3
_TARGETS = {
    16: Target("MLA decode, 16 heads", floor=0.9, goal=1.05),
    128: Target("MLA decode, 128 heads", floor=0.8, goal=1.2),
}


@benchmark(axes={"shape": ["64x4096"], "heads": list(_TARGETS)})
def decode(state: State) -> None:
    (batch, keys), heads, size = state.extents(), state["heads"], _LATENT + _ROTARY
    entries = -(-keys // _PAGE_SIZE)
    q = state.normal((batch, heads, 1, size), nk.bfloat16)
    pages = state.normal((batch * entries, _PAGE_SIZE, size), nk.bfloat16)
    table = nk.asarray(np.random.default_rng(0).permutation(len(pages)).astype(np.int32).reshape(batch, -1))
    lengths = nk.asarray(np.full(batch, keys, np.int32))
    state.target, state.bytes = _TARGETS.get(heads), pages.nbytes + 2 * q.nbytes
    state.flops = 2 * batch * heads * keys * (size + _LATENT)

    def make_peer(torch: Any, flashinfer: Any) -> Callable[[], Any]:
        workspace = torch.empty(128 << 20, dtype=torch.int8, device="cuda")
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
        starts = torch.arange(batch + 1, dtype=torch.int32, device="cuda")
        indices = starts, starts * entries, to_torch(table).flatten(), to_torch(lengths)
        wrapper.plan(*indices, heads, _LATENT, _ROTARY, _PAGE_SIZE, False, _SCALE, torch.bfloat16, torch.bfloat16)
        parts = [part for x in (to_torch(q)[:, :, 0], to_torch(pages)) for part in x.split([_LATENT, _ROTARY], -1)]
        return lambda: wrapper.run(*parts)

    def last_sequence(result: Any) -> tuple[Any, Any]:
        query, used = (nk.asnumpy(x).astype(np.float64) for x in (q[-1:], nk.take(pages, table[-1], 0)))
        with nk.options(backend="numpy"):
            return result[-1:], nk.mla_attention(query, used, np.arange(entries)[None], keys, scale=_SCALE)

    state.peer("FlashInfer", make_peer, needs=("torch", "flashinfer"))
    state.check(last_sequence, _TOLERANCE)
    state.exec(lambda launch: nk.mla_attention(q, pages, table, lengths, scale=_SCALE))
