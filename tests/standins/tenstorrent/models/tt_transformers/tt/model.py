"""transformers' model, with no memory but the blocks that a call names."""

import torch
import transformers


class Transformer:
    def __init__(
        self,
        args,
        dtype,
        mesh_device,
        state_dict,
        weight_cache_path,
        paged_attention_config=None,
        use_paged_kv_cache=False,
    ):
        assert use_paged_kv_cache, "otherwise it keeps a cache of its own"
        self._model = transformers.AutoModelForCausalLM.from_config(args.hf_config).eval()
        self._model.load_state_dict(state_dict)

    @torch.no_grad()
    def run(self, tokens, start, table, layers):
        """`layers` has each one's keys and values, as [chips, blocks, heads, block size, width]."""
        size = layers[0][0].shape[3]
        positions = torch.arange(start + len(tokens))
        blocks, offsets = table[positions // size].long(), positions % size
        past = transformers.DynamicCache()
        for index, pair in enumerate(layers if start else ()):
            read = [half[:, blocks[:start], :, offsets[:start]] for half in pair]
            past.update(*(half.flatten(1, 2).transpose(0, 1)[None] for half in read), index)
        # By position, because the cache's keyword differs between versions.
        logits = self._model(tokens[None].long(), None, None, past).logits[0]
        for pair, made in zip(layers, past.layers, strict=True):
            for half, values in zip(pair, (made.keys, made.values), strict=True):
                new = values[0, :, start:].transpose(0, 1).unflatten(1, (len(half), -1))
                half[:, blocks[start:], :, offsets[start:]] = new
        return logits
