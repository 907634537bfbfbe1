"""Mamba-2, Mamba-3 and linear attention, and the tensor-core kernel that runs a recurrence in chunks."""
