import os
from enum import Enum
from pathlib import Path

import transformers
import ttnn

TensorGroup = Enum("TensorGroup", "KV_CACHE WQKV")


class DecodersPrecision:
    @classmethod
    def accuracy(cls, num_decoders, model_name):
        return cls()

    def get_tensor_dtype(self, decoder_id, tensor):
        return ttnn.bfloat16 if tensor is TensorGroup.KV_CACHE else None


class ModelArgs:
    def __init__(
        self,
        mesh_device,
        instruct=False,
        dummy_weights=False,
        max_batch_size=1,
        max_seq_len=1024 * 128,
        optimizations=None,
    ):
        assert max_batch_size in (1, 2, 4, 8, 16, 32)
        self.max_batch_size, self.max_seq_len = max_batch_size, max_seq_len
        self.CKPT_DIR = os.environ["HF_MODEL"]
        self.model_name = Path(self.CKPT_DIR).name
        self.hf_config = transformers.AutoConfig.from_pretrained(self.CKPT_DIR)
        self.n_layers = self.hf_config.num_hidden_layers
        assert self.hf_config.num_key_value_heads % mesh_device.chips == 0
        self.optimizations = optimizations(self)

    def load_state_dict(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.CKPT_DIR).state_dict()

    def weight_cache_path(self, dtype):
        return Path("model_cache", self.model_name)
