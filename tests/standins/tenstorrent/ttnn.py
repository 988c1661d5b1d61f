"""A stand-in for ttnn: cards of two chips each, whose memory is the host's."""

import os
from enum import Enum
from functools import cache
from types import SimpleNamespace

import torch

CHIPS_ON_A_CARD = 2
DRAM_BANKS, BANK_BYTES = 12, 1 << 30

FabricConfig = Enum("FabricConfig", "DISABLED FABRIC_1D")
FabricReliabilityMode = Enum("FabricReliabilityMode", "STRICT_INIT RELAXED_INIT")
BufferType = Enum("BufferType", "DRAM L1")
bfloat8_b, bfloat16, TILE_LAYOUT, DRAM_MEMORY_CONFIG = (object() for _ in range(4))

fabric = FabricConfig.DISABLED
open_meshes = []


@cache
def claimed_cards():
    """The first use claims every card that is visible then."""
    return os.environ["TT_VISIBLE_DEVICES"].split(",")


def get_num_devices():
    return CHIPS_ON_A_CARD * len(claimed_cards())


class MeshShape:
    def __init__(self, rows, columns):
        self.chips = rows * columns


class ReplicateTensorToMesh:
    def __init__(self, mesh_device):
        self.mesh = mesh_device


def set_fabric_config(config, reliability_mode=FabricReliabilityMode.STRICT_INIT):
    global fabric
    assert not open_meshes, "the fabric is set before a mesh is opened"
    fabric = config


def open_mesh_device(mesh_shape=None, l1_small_size=0, trace_region_size=0):
    assert mesh_shape.chips <= get_num_devices()
    assert mesh_shape.chips == 1 or fabric is FabricConfig.FABRIC_1D, "several chips need a fabric"
    mesh = SimpleNamespace(chips=mesh_shape.chips, trace_bytes=trace_region_size, allocated=0)
    open_meshes.append(mesh)
    return mesh


def close_mesh_device(mesh_device):
    open_meshes.remove(mesh_device)


def get_memory_view(device, buffer_type):
    assert buffer_type is BufferType.DRAM
    used = device.allocated // DRAM_BANKS
    return SimpleNamespace(
        num_banks=DRAM_BANKS,
        total_bytes_allocated_per_bank=used,
        total_bytes_free_per_bank=BANK_BYTES - used,
    )


def as_tensor(
    tensor, dtype=None, *, layout=None, device=None, memory_config=None, mesh_mapper=None
):
    """One for each chip. They hold NaN, so that reading what was never written shows."""
    assert dtype in (bfloat8_b, bfloat16)
    assert (layout, memory_config) == (TILE_LAYOUT, DRAM_MEMORY_CONFIG)
    assert mesh_mapper.mesh is device
    device.allocated += 2 * tensor.numel()
    return torch.full((device.chips, *tensor.shape), torch.nan)
