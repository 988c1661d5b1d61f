"""Importing it registers the backend, here with gloo's collectives."""

import torch.distributed as dist

dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["cpu"])
