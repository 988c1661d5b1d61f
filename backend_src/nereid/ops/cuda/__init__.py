"""Ops for NVIDIA GPUs, with kernels in the Triton language. Importing this needs `triton`."""

from nereid.ops.cuda.ops import CudaOps

__all__ = ["CudaOps"]
