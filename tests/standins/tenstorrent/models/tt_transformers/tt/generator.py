"""The calls that a server makes, and their rules."""

from typing import ClassVar

import numpy as np
import torch
from torch.nn.functional import pad

RELOADS = {
    "reload_inputs": True,
    "reload_page_table": False,
    "reload_sampling_params": False,
    "reset_sampling_state": False,
}
TRACE_BYTES = 70_017_024  # what tt-metal measured for Llama-3.1-8B on a P150
calls = []  # (name, traced)


class Generator:
    model_capabilities: ClassVar = {"supports_prefix_caching": True}
    decode_input_update_contract = 1

    def __init__(self, model, model_args, mesh_device, processor=None, tokenizer=None):
        (self._model,), (self._args,), self._mesh = model, model_args, mesh_device
        self.already_warmed_up_prefill = False
        self._positions = {}  # where each row's request has got to
        self._width = None

    def warmup_model_prefill(self, kv_cache, enable_trace, can_sample_on_device):
        if not self.already_warmed_up_prefill:
            self.already_warmed_up_prefill = True
            self._note("warm prefill", enable_trace)

    def warmup_model_decode(
        self, kv_cache, enable_trace, max_batch_size, num_blocks, can_sample_on_device
    ):
        assert max_batch_size == self._args.max_batch_size
        self._width = num_blocks
        self._note("warm decode", enable_trace)

    def prefill_forward_text(
        self,
        tokens,
        page_table=None,
        kv_cache=None,
        prompt_lens=None,
        empty_slots=None,
        enable_trace=True,
        model_id_warmup=None,
        sampling_params=None,
        start_pos=None,
        return_hidden_states=False,
        warmup_prefill=True,
    ):
        self._note("prefill", enable_trace)
        assert sampling_params is None
        assert all(isinstance(each, np.ndarray) for each in (prompt_lens, start_pos))
        (layers,), logits = kv_cache, {}
        size = layers[0][0].shape[3]
        # Backwards, since the prompts of one call may run as a batch.
        for index, slot in reversed(list(enumerate(empty_slots))):
            start, end = int(start_pos[index]), int(prompt_lens[index])
            assert 0 <= slot < self._args.max_batch_size
            assert 0 <= start < end <= tokens.shape[1]
            assert start % size == 0, "a prefix is whole blocks"
            assert not start or self.model_capabilities["supports_prefix_caching"]
            self._check_table(page_table[index], end, layers)
            count = end - start
            padded = 128 if count <= 128 else max(1024, 1 << (count - 1).bit_length())
            assert padded <= self._args.max_seq_len
            # The padding is computed too, and written wherever the table says.
            new = pad(tokens[index, start:end], (0, padded - count))
            table = pad(page_table[index], (0, padded // size))
            logits[index] = self._model.run(new, start, table, layers)[count - 1]
            self._positions[slot] = end
        return torch.stack([logits[index] for index in sorted(logits)])[:, None]

    def decode_forward(
        self,
        tokens,
        start_pos,
        page_table=None,
        kv_cache=None,
        enable_trace=True,
        read_from_device=True,
        sampling_params=None,
        **reloads,
    ):
        self._note("decode", enable_trace)
        assert reloads == (RELOADS if self.decode_input_update_contract == 1 else {})
        assert read_from_device
        assert sampling_params is None
        rows, (layers,) = self._args.max_batch_size, kv_cache
        self._width = self._width or page_table.shape[1]
        assert tokens.dtype == start_pos.dtype == torch.int32
        assert (tokens.shape, start_pos.shape) == ((rows, 1), (rows,))
        assert page_table.shape == (rows, self._width), "a trace has one shape"
        logits = torch.full((rows, 1, self._args.hf_config.vocab_size), torch.nan)
        for row, position in enumerate(start_pos.tolist()):
            if position == -1:
                assert not tokens[row].any()
                assert not page_table[row].any()
                continue
            assert position == self._positions.get(row), "a request stays in its prompt's slot"
            self._check_table(page_table[row], position + 1, layers)
            logits[row] = self._model.run(tokens[row], position, page_table[row], layers)
            self._positions[row] += 1
        return (logits, None) if self.decode_input_update_contract else logits

    def _check_table(self, table, length, layers):
        _, blocks, _, size, _ = layers[0][0].shape
        assert table.dtype == torch.int32
        assert length <= min(len(table) * size, self._args.max_seq_len)
        assert table[: -(-length // size)].all(), "block 0 is for padding"
        assert table.max() < blocks

    def _note(self, name, is_traced):
        region = self._mesh.trace_bytes  # with none, each trace is allocated as it is captured
        if is_traced and 0 < region < TRACE_BYTES:
            raise RuntimeError(
                f"Creating trace buffers of size {TRACE_BYTES}B on MeshDevice 0, "
                f"but only {region}B is allocated for trace region."
            )
        calls.append((name, is_traced))
