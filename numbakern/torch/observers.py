"""Whether anything could tell that a call went around PyTorch's dispatcher, which costs more than a small op."""

import functools
import operator
from typing import Any

import torch

_C = torch._C
_TYPES = (torch.Tensor, torch.nn.Parameter)
_AUTOGRAD = _C.DispatchKey.AutogradFunctionality


def _all_but(*names: str) -> int:
    """The bits of every other dispatch key."""
    return ~functools.reduce(operator.or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, x)).raw_repr() for x in names))


_UNUSUAL_TENSOR = _all_but("CPU", "CUDA", "ADInplaceOrView", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
_UNUSUAL_THREAD = _all_but("BackendSelect", "ADInplaceOrView")


def is_plain(tensor: Any) -> bool:
    """Whether it is dense memory that holds its values, unlike a subclass, a wrapper or a lazy conjugate."""
    return type(tensor) in _TYPES and not _C._dispatch_keys(tensor).raw_repr() & _UNUSUAL_TENSOR


def unobserved() -> bool:
    """Dispatch modes, `torch.func`, functionalization and the JIT's tracer each add a dispatch key to the thread."""
    return not (
        torch.compiler.is_compiling()
        or _C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_THREAD
        or _C._is_torch_function_mode_enabled()
        or _C._autograd._profiler_enabled()
        or torch.autograd.profiler._is_profiler_enabled  # which may be watching all threads from another
    )


def reaches_autograd(tensors: Any) -> bool:
    """Whether the dispatcher would do nothing with this call but hand it to the operator's kernel for autograd."""
    return unobserved() and not _C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD) and all(map(is_plain, tensors))
