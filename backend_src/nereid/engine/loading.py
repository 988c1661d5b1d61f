"""Puts a checkpoint's weights on a device, at start-up and for an update."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from nereid.devices import Device
from nereid.devices.places import Places
from nereid.engine.memory import GIB, pool_pages
from nereid.errors import InvalidRequest, StartupError
from nereid.model.cache import CacheEntry, usual_folder
from nereid.model.checkpoint import Checkpoint, blame
from nereid.model.holdings import Holdings
from nereid.model.identity import Identity
from nereid.model.inventory import Inventory
from nereid.model.network import Network
from nereid.model.policy import Policy
from nereid.model.rules import read_rules
from nereid.model.shard import WHOLE, Shard
from nereid.model.successor import Successors
from nereid.model.weights import Weights

log = logging.getLogger(__name__)

# Fewer rounded or unpacked values than this take too little time to be worth a file.
FEWEST_CACHED_VALUES = 50_000_000


class Loaded:
    """One rank's model, and how many pages of KV fit beside it."""

    def __init__(self, device: Device, checkpoint: Checkpoint, shard: Shard = WHOLE) -> None:
        spec, files = checkpoint.spec, Identity(checkpoint.weights)
        places = Places(device, checkpoint.dtype)
        self._ops, self._shard, self._successors = places.main, shard, Successors(checkpoint)
        if other := device.settings.weights:
            with blame(other, "weights"):
                self._successors.check_architecture(other)
        policy = _policy(device, places, spec.names.prefix)
        inventory = Inventory(checkpoint, places.main, policy, shard)
        if not shard.rank:  # the others lack some modules
            policy.check_all_used([m for item in inventory.matrices.values() for m in item.modules])
        _check_formats(device, inventory)
        twins = set(filter(inventory.is_twin, inventory.matrices))
        weight_bytes = _check_room(places, inventory, twins)
        self.page_count = pool_pages(device, places.main, shard.narrow(spec), weight_bytes)

        folder = _cache_folder(device.settings.weight_cache, inventory, checkpoint.weights)
        holdings = Holdings(places.joined(), inventory, twins)
        network = checkpoint.build(spec, checkpoint.weights, holdings, shard)
        # The config says how tensors are cut and ordered.
        config = replace(spec, context_length=0, rope=None, local_rope=None)
        shaped_by = files.marks, config, shard.rank, shard.count, holdings.layout()
        entry = folder and CacheEntry(folder, shaped_by, holdings.buffers())
        is_cached = entry and entry.read()
        if not is_cached:
            _fill(holdings, inventory, twins)
        _check_unchanged(files)
        if entry and not is_cached:
            entry.write(shard.count)
        self._holdings = None if device.converts_weights else holdings
        del holdings, entry  # so that a device frees each weight as it converts it
        self.network: Network = device.prepare(network)

    def plan_update(self, weights: str | dict[str, Tensor]) -> Iterator[None]:
        """Checks a checkpoint's or a dict's tensors at once, and raises InvalidRequest if it must.

        Iterating replaces the weights in place, a little at a time.
        """
        if not self._holdings:
            raise InvalidRequest("weights that QUANT_CONFIG has converted cannot be replaced")
        try:
            checkpoint = self._successors.open(weights)
            files = Identity(checkpoint.weights if isinstance(weights, str) else Weights([]))
            inventory = Inventory(checkpoint, self._ops, Policy(self._ops), self._shard)
            self._holdings.check_fits(inventory)
        except Exception as cause:  # the libraries raise many types for a bad config
            raise InvalidRequest(f"the weights are unchanged: {cause}") from cause
        return _replace(self._holdings, inventory, files)


def _replace(holdings: Holdings, inventory: Inventory, files: Identity) -> Iterator[None]:
    _check_unchanged(files)
    holdings.rewrite_constants(inventory)
    for _ in holdings.write_matrices(inventory):
        yield
    _check_unchanged(files)


def _check_unchanged(files: Identity) -> None:
    for path in files.changed():
        raise StartupError(f"{path.name} changed while it was being read")


def _policy(device: Device, places: Places, prefix: str) -> Policy:
    settings = device.settings
    rules = read_rules(settings.rules) if settings.rules else []
    askers = [rule.title for rule in rules if rule.precision == "fp8"]
    if not device.has_fp8 and (askers or settings.quantize == "fp8"):
        asker = askers[0] if askers else "--quantize"
        raise StartupError(f"{asker}: fp8 needs a CUDA device of sm_89 or later")
    return Policy(places.main, settings.quantize, rules, places.ops_on, prefix)


def _check_formats(device: Device, inventory: Inventory) -> None:
    settings, items = device.settings, inventory.matrices.values()
    formats = [item.choice.format for item in items if item.choice.format]
    if device.converts_weights and (formats or settings.rules):
        raise StartupError("QUANT_CONFIG cannot go with --quantize, --rules or a quantized file")
    if settings.int8_activations and all(format.is_float for format in formats):
        raise StartupError(
            "--int8-activations needs integer weights: add --quantize int8 or int4, or serve a "
            "quantized GGUF file"
        )
    kept = [i for i in items if i.choice.format and i.choice.format == i.stack[0].format]
    if settings.quantize and kept:
        log.warning(
            "--quantize %s does not apply to %d of %d matrices, which come quantized; "
            "only --rules can round them again",
            *(settings.quantize, len(kept), len(items)),
        )


def _check_room(places: Places, inventory: Inventory, twins: set[str]) -> int:
    """Gives the bytes on the main device, which are checked with the KV pool."""
    sizes = inventory.sizes(twins)
    for ops, size in sizes.items():
        log.info("the weights take %.1f MiB on %s", size / 2**20, ops.device)
        if ops is not places.main and size > (free := places.devices[ops].free_bytes()):
            raise StartupError(
                f"too little memory on {ops.device}: --rules puts {size / GIB:.1f} GiB there, "
                f"but {free / GIB:.1f} GiB is free"
            )
    return sizes[places.main]


def _cache_folder(setting: str, inventory: Inventory, weights: Weights) -> Path | None:
    rounded = sum(item.values for item in inventory.matrices.values() if item.choice.format)
    if setting == "off" or (setting == "auto" and rounded < FEWEST_CACHED_VALUES):
        return None
    if any(stored.extent is None for stored in weights.unclaimed()):
        # It was read when it was opened, and the file there now may be another.
        log.warning("not caching the weights: that needs safetensors or GGUF, not a pickle")
        return None
    return usual_folder() if setting == "auto" else Path(setting)


def _fill(holdings: Holdings, inventory: Inventory, twins: set[str]) -> None:
    total = sum(item.values for name, item in inventory.matrices.items() if name not in twins)
    progress = tqdm(None, "Loading", total, leave=False, unit="", unit_scale=True, delay=2)
    # The threads meet after each small op, so one that has lost its core would hold up all.
    torch.set_num_threads(max(1, (threads := torch.get_num_threads()) // 2))
    try:
        for count in holdings.write_matrices(inventory):
            progress.update(count)
    finally:
        progress.close()
        torch.set_num_threads(threads)
