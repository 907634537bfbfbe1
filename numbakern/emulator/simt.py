"""SIMT execution: divergence and reconvergence of warps that run in lockstep.

Lanes that branch apart form paths, which run one at a time. The path with the lowest program counter runs first, and
paths that reach the same basic block merge (min-PC reconvergence). A path that waits or spins lets the others run, as
under Volta's independent thread scheduling.
"""

import numpy as np

from numbakern.emulator.control_flow import EXIT, BasicBlock, Program
from numbakern.emulator.faults import KernelFault, Violation
from numbakern.emulator.parser import Statement
from numbakern.emulator.ptx_types import Array
from numbakern.emulator.warps import LockstepWarps

_LOOP_ITERATIONS_PER_RUN = 200


class SimtExecutor:
    """An executor runs a program on one set of lockstep warps."""

    def __init__(self, program: Program, warps: LockstepWarps) -> None:
        self.program, self.warps = program, warps
        self.paths = {0: warps.live}
        """The mask of the lanes that stand at the start of each basic block, by its program counter."""
        self._stalled: set[int] = set()
        for slot, provide in program.providers.items():
            warps.registers[slot] = np.full(warps.width, provide(warps)).astype(program.kernel.dtypes[slot])

    def run(self) -> bool:
        """Run until every path waits, or it is time to yield. Return whether any instruction ran."""
        blocks, paths, stalled = self.program.basic_blocks, self.paths, self._stalled
        stalled.clear()
        ran, iterations = False, 0
        while ready := paths.keys() - stalled:
            block = blocks[min(ready)]
            self.warps.select(paths.pop(block.pc))
            while self._enter(block):
                ran = True
                successor = self._execute(block)
                if paths or successor.pc <= block.pc or block.yields:
                    self._move(self.warps.active_mask, block, successor)
                    iterations += successor.pc <= block.pc
                    if block.yields or iterations > _LOOP_ITERATIONS_PER_RUN:
                        return True
                    break
                block = successor
        return ran

    def _enter(self, block: BasicBlock) -> bool:
        """Leave behind the lanes that must wait at the start of the block. Return whether any remain."""
        if not block.ready:
            return True
        try:
            released = block.ready(self.warps)
        except Violation as violation:
            raise self._fault(violation, block.origin) from None
        if released is self.warps.active_mask or (count := np.count_nonzero(released)) == self.warps.active_count:
            return True
        self.paths[block.pc] = self.warps.active_mask ^ released
        self._stalled.add(block.pc)
        if count:
            self.warps.select(released)
        return bool(count)

    def _execute(self, block: BasicBlock) -> BasicBlock:
        """Run a basic block, and return where the lanes that are still active go next."""
        warps = self.warps
        try:
            for execute in block.handlers:
                execute(warps)
        except Violation as violation:
            raise self._fault(violation, block.statements[block.handlers.index(execute)]) from None
        if block.condition and block.target:
            taken = block.condition(warps.registers) & warps.active_mask
            count = np.count_nonzero(taken)
            if count == warps.active_count:
                return block.target
            if count:
                self._move(taken, block, block.target)
                warps.select(warps.active_mask ^ taken)
        assert block.fallthrough
        return block.fallthrough

    def _move(self, mask: Array, origin: BasicBlock, destination: BasicBlock) -> None:
        pc = destination.pc
        if pc == EXIT:
            self._retire(mask)
            return
        self.paths[pc] = self.paths[pc] | mask if pc in self.paths else mask
        if self.warps.spinning and pc <= origin.pc:
            self.warps.spinning = False
            self._stalled.add(pc)
        else:
            self._stalled.discard(pc)

    def _retire(self, mask: Array) -> None:
        self.warps.live = self.warps.live ^ mask
        self.warps.live_count = int(np.count_nonzero(self.warps.live))
        self._stalled.clear()
        try:
            self.warps.wave.retire(self.warps.block[mask])
        except Violation as violation:
            raise self._fault(Violation(str(violation), int(mask.argmax())), None) from None

    def _fault(self, violation: Violation, statement: Statement | None) -> KernelFault:
        warps = self.warps
        lane = int(warps.active_mask.argmax()) if violation.lane is None else violation.lane
        return KernelFault(f"{violation}\n  in kernel {warps.launch.binary.name}, {warps.describe(lane, statement)}")
