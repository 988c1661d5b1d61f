"""The tuned CPU ops. The kernels are in csrc/."""

from nereid.ops.cpu.ops import CpuOps, instruction_sets, obstacle

__all__ = ["CpuOps", "instruction_sets", "obstacle"]
