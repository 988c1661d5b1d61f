"""The tuned CPU ops. The kernels are in csrc/, and each instruction set multiplies with:

set                  bfloat16 weights  quantized weights  8-bit inputs
amx                  tiles             bfloat16 pairs     byte tiles, and vpdpbusd
avx512bf16           bfloat16 pairs    bfloat16 pairs     vpdpbusd
avx512vnni, avxvnni  vpdpwssd          vpdpwssd           vpdpbusd
avx512, avx2         vpmaddwd          vpmaddwd           vpmaddubsw, for codes of up to 6 bits
neon                 float32           float32            sdot
portable             float32           float32            16-bit products

AMX uses its tiles for any number of rows, because they sum in an order of their own.
"""

from nereid.ops.cpu.ops import CpuOps, instruction_sets, obstacle

__all__ = ["CpuOps", "instruction_sets", "obstacle"]
