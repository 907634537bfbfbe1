"""What a kernel's author needs to know about a card, as plain data."""

from dataclasses import dataclass, replace

KIB = 1024
REGISTERS_PER_SM = 65536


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

    @property
    def hopper(self) -> bool:
        """Whether the card has wgmma, which neither older nor newer ones do."""
        return self.capability == (9, 0)

    @property
    def slow_float64(self) -> bool:
        """Whether float64 runs at 1/32 of float32's rate or less: on the T4, GeForce cards, the L4 and their kin."""
        return self.capability not in ((8, 0), (9, 0), (10, 0))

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


T4 = Hardware("Tesla T4", (7, 5), 40, 64 * KIB, 64 * KIB, 1024, 4 << 20, 320e9)
A100 = Hardware("NVIDIA A100", (8, 0), 108, 163 * KIB, 164 * KIB, 2048, 40 << 20, 2039e9)
RTX_4090 = Hardware("NVIDIA GeForce RTX 4090", (8, 9), 128, 99 * KIB, 100 * KIB, 1536, 72 << 20, 1008e9)
H100 = Hardware("NVIDIA H100 80GB HBM3", (9, 0), 132, 227 * KIB, 228 * KIB, 2048, 50 << 20, 3352e9, 8)
B200 = Hardware("NVIDIA B200", (10, 0), 148, 227 * KIB, 228 * KIB, 2048, 126 << 20, 7672e9, 8)
RTX_5090 = Hardware("NVIDIA GeForce RTX 5090", (12, 0), 170, 99 * KIB, 100 * KIB, 1536, 96 << 20, 1792e9, 8)

KNOWN = (T4, A100, RTX_4090, H100, B200, RTX_5090)
"""One card for each architecture that the compile checks cover."""

# Few multiprocessors, so that a small problem already takes a persistent kernel round its loop.
EMULATED = {
    target: replace(card, name=f"emulated {target}", multiprocessors=4)
    for target, card in {"sm_75": T4, "sm_80": A100, "sm_89": RTX_4090, "sm_90": H100}.items()
}
