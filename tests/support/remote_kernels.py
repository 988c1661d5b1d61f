"""Stands in for the kernels' module, and runs its calls in a program: kernel_server.c.

That program may be for another processor, or be built with a sanitizer. Each run sends it the
tensors that the calls point into, and reads them back.
"""

import ctypes
import struct
import subprocess
from bisect import bisect_right

import numpy as np
import torch

from nereid.ops.cpu import memory, ops
from nereid.ops.cpu.calls import POINTERS, join_calls
from support.kernels import IN_SHORTS

# Those whose addresses a test has taken, by address.
_STORAGES = {}


class RemoteKernels:
    def __init__(self, command):
        self.program = command[-1]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._sets = self._process.stdout.readline().decode().split()

    def close(self):
        self._process.communicate()

    def install(self, monkeypatch):
        data_ptr = torch.Tensor.data_ptr

        def noting_storage(tensor):
            storage = tensor.untyped_storage()
            _STORAGES[storage.data_ptr()] = storage
            return data_ptr(tensor)

        _STORAGES.clear()
        monkeypatch.setattr(torch.Tensor, "data_ptr", noting_storage)
        monkeypatch.setattr(memory, "BLOCK_BYTES", 1)  # a storage for each tensor
        monkeypatch.setattr(ops, "_kernels", self)

    def instruction_sets(self):
        return self._sets

    def has_shorts(self, name):
        return name in IN_SHORTS

    def run(self, calls, name, threads):
        calls = join_calls([bytes(calls)])
        words = calls.view(np.uint64).reshape(-1, calls.itemsize // 8)
        starts, used, pointers = sorted(_STORAGES), {}, []
        for call, field in zip(*words[:, : len(POINTERS)].nonzero(), strict=True):
            address = int(words[call, field])
            start = starts[bisect_right(starts, address) - 1]
            assert 0 <= address - start < _STORAGES[start].nbytes(), POINTERS[field]
            buffer = used.setdefault(start, len(used))
            pointers.append(
                struct.pack("3Q", call * words.shape[1] + field, buffer, address - start)
            )
        buffers = [(ctypes.c_char * _STORAGES[at].nbytes()).from_address(at) for at in used]
        counts = self._sets.index(name), threads, len(calls), len(buffers), len(pointers)
        sized = [part for each in buffers for part in (struct.pack("Q", len(each)), each)]
        self._process.stdin.writelines(
            [struct.pack("5Q", *counts), calls.tobytes(), *sized, *pointers]
        )
        self._process.stdin.flush()
        for buffer in buffers:
            assert self._process.stdout.readinto(buffer) == len(buffer), "the kernels crashed"
