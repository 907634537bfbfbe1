"""What a kernel's author needs to know about a card, as plain data."""

from dataclasses import dataclass, replace
from typing import NamedTuple

KIB = 1024
REGISTERS_PER_SM = 65536


class Rates(NamedTuple):
    """The multiply-adds of one multiprocessor in a cycle: a data sheet's dense peak, over their count and clock."""

    half: int
    """On tensor cores, with float32 sums. tf32 runs at half of it, and fp8 at twice."""
    int8: int
    float32: int
    float64: int
    """On tensor cores, where those are faster."""


_RATES = {
    (7, 5): Rates(512, 1024, 64, 2),
    (8, 0): Rates(1024, 2048, 64, 64),
    (9, 0): Rates(2048, 4096, 128, 128),
    (10, 0): Rates(1024, 2048, 128, 64),  # its peak needs tcgen05, so `mma.sync` is given the A100's rates
}
_GRAPHICS_RATES = Rates(512, 1024, 128, 2)
"""Those of the other cards, such as the A10, the L4, the L40S and the RTX series."""


@dataclass(frozen=True)
class Hardware:
    """A description of one GPU. Choosing and compiling a kernel need only this, never the card itself."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_per_block: int
    """The most shared memory that one block may ask for, in bytes."""
    shared_per_multiprocessor: int
    threads_per_multiprocessor: int
    l2_bytes: int
    bandwidth: float
    """Peak memory bandwidth, in bytes a second."""
    max_cluster: int = 1
    """The most blocks in a cluster that fit, at one block to a multiprocessor. A MIG slice may take fewer than 8."""
    clock: float = 1.98e9
    """Its boost clock, in cycles a second."""

    @property
    def hopper(self) -> bool:
        """Whether the card has wgmma, which neither older nor newer ones do."""
        return self.capability == (9, 0)

    @property
    def rates(self) -> Rates:
        """GeForce cards sum in float32 at half the rate of their kin."""
        rates = _RATES.get(self.capability, _GRAPHICS_RATES)
        return rates._replace(half=rates.half // 2) if "GeForce" in self.name else rates

    @property
    def bytes_per_cycle(self) -> float:
        return self.bandwidth / self.clock

    @property
    def slow_float64(self) -> bool:
        """Whether float64 runs at 1/32 of float32's rate or less: on the T4, GeForce cards, the L4 and their kin."""
        return 32 * self.rates.float64 <= self.rates.float32

    @property
    def float64_tensor_cores(self) -> bool:
        """Whether they take float64 at twice the ordinary cores' rate, which then equals float32's."""
        return self.rates.float64 == self.rates.float32

    @property
    def splits_float32(self) -> bool:
        """Whether six bfloat16 products on tensor cores take less time than one in float32."""
        return self.capability >= (8, 0) and self.rates.half > 6 * self.rates.float32

    def blocks_per_sm(self, threads: int, shared_bytes: int = 0, registers: int = 0) -> int:
        """How many blocks fit on a multiprocessor at once, given each one's size and its registers for each thread."""
        by_shared = self.shared_per_multiprocessor // max(shared_bytes + self.reserved_shared, 1)
        return min(
            self.threads_per_multiprocessor // threads, by_shared, REGISTERS_PER_SM // max(threads * registers, 1)
        )

    def shared_for(self, blocks_per_sm: int) -> int:
        """The most shared memory that a block may take, if that many are to fit on a multiprocessor."""
        return min(self.shared_per_multiprocessor // blocks_per_sm - self.reserved_shared, self.shared_per_block)

    @property
    def reserved_shared(self) -> int:
        """What the driver keeps of shared memory for each block."""
        return self.shared_per_multiprocessor - self.shared_per_block

    @property
    def architecture(self) -> str:
        """The name to compile for, such as `sm_80` or `sm_90a`."""
        return "sm_{}{}".format(*self.capability) + "a" * self.hopper


T4 = Hardware("Tesla T4", (7, 5), 40, 64 * KIB, 64 * KIB, 1024, 4 << 20, 320e9, 1, 1.59e9)
A100 = Hardware("NVIDIA A100", (8, 0), 108, 163 * KIB, 164 * KIB, 2048, 40 << 20, 2039e9, 1, 1.41e9)
RTX_4090 = Hardware("NVIDIA GeForce RTX 4090", (8, 9), 128, 99 * KIB, 100 * KIB, 1536, 72 << 20, 1008e9, 1, 2.52e9)
H100 = Hardware("NVIDIA H100 80GB HBM3", (9, 0), 132, 227 * KIB, 228 * KIB, 2048, 50 << 20, 3352e9, 8)
B200 = Hardware("NVIDIA B200", (10, 0), 148, 227 * KIB, 228 * KIB, 2048, 126 << 20, 7672e9, 8)
RTX_5090 = Hardware("NVIDIA GeForce RTX 5090", (12, 0), 170, 99 * KIB, 100 * KIB, 1536, 96 << 20, 1792e9, 8, 2.41e9)

KNOWN = (T4, A100, RTX_4090, H100, B200, RTX_5090)
"""One card for each architecture that the compile checks cover."""

# Few multiprocessors, so that a small problem already takes a persistent kernel round its loop.
EMULATED = {
    target: replace(
        card, name=f"emulated {target}", multiprocessors=4, bandwidth=card.bandwidth * 4 / card.multiprocessors
    )
    for target, card in {"sm_75": T4, "sm_80": A100, "sm_89": RTX_4090, "sm_90": H100}.items()
}
