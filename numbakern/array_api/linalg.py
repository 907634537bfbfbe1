"""The standard's `linalg` extension. Products and norms are ours, and factorizations are lent."""

import typing as _typing

import numpy as _np

from numbakern.array_api.functions import matmul

_NUMPYS = """
cholesky cross det diagonal eigh eigvalsh inv matrix_norm matrix_power matrix_rank matrix_transpose outer pinv qr
slogdet solve svd svdvals tensordot trace vecdot vector_norm
"""
globals().update({name: getattr(_np.linalg, name) for name in _NUMPYS.split()})
__all__ = ["eig", "eigvals", "matmul"]
__all__ += _NUMPYS.split()


def _as_complex(x: _typing.Any) -> _typing.Any:
    return x.astype(_np.result_type(x, _np.complex64), copy=False)


def eig(x: _typing.Any, /) -> _typing.Any:
    """The eigenvalues and eigenvectors of square matrices. Both are complex, whatever their values.

    >>> nk.array_api.linalg.eig(nk.eye(1)).eigenvalues.tolist()
    [(1+0j)]
    """
    found: _typing.Any = _np.linalg.eig(x)
    return found._make(map(_as_complex, found))


def eigvals(x: _typing.Any, /) -> _typing.Any:
    """The eigenvalues of square matrices. They are complex, whatever their values.

    >>> nk.array_api.linalg.eigvals(nk.eye(1)).tolist()
    [(1+0j)]
    """
    return _as_complex(_np.linalg.eigvals(x))


if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
