"""Puts a checkpoint's weights on a device, at start-up and for an update."""

import logging
from collections.abc import Iterator

import torch
from torch import Tensor
from tqdm import tqdm

from nereid.devices import Device
from nereid.devices.places import Places
from nereid.engine.memory import GIB, NO_DRAFTER, Footprint, pool_pages
from nereid.errors import InvalidRequest, StartupError
from nereid.model.cache import CacheEntry, cache_folder
from nereid.model.checkpoint import Checkpoint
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


class Loaded:
    """One rank's model, and how many pages of KV fit beside it."""

    def __init__(
        self,
        device: Device,
        checkpoint: Checkpoint,
        shard: Shard = WHOLE,
        drafter: Footprint = NO_DRAFTER,
    ) -> None:
        spec, files = checkpoint.spec, Identity(checkpoint.weights)
        places = Places(device, checkpoint.dtype)
        self._ops, self._shard, self._successors = places.main, shard, Successors(checkpoint)
        inventory = _take_inventory(device, places, checkpoint, shard)
        weight_bytes = _check_room(places, inventory)
        self.page_count = pool_pages(device, places.main, shard.narrow(spec), weight_bytes, drafter)

        folder = cache_folder(device.settings.weight_cache, inventory, checkpoint.weights)
        holdings = Holdings(places.joined(), inventory)
        network = checkpoint.build(spec, checkpoint.weights, holdings, shard)
        entry = CacheEntry.of(folder, files, spec, shard, holdings) if folder else None
        _fill(holdings, inventory, files, entry, shard.count)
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
    files.check()
    holdings.rewrite_constants(inventory)
    for _ in holdings.write_matrices(inventory):
        yield
    files.check()


def _take_inventory(
    device: Device, places: Places, checkpoint: Checkpoint, shard: Shard
) -> Inventory:
    policy = _policy(device, places, checkpoint.spec.names.prefix)
    inventory = Inventory(checkpoint, places.main, policy, shard)
    if not shard.rank:  # the others lack some modules
        policy.check_all_used([m for item in inventory.matrices.values() for m in item.modules])
    _check_formats(device, inventory)
    return inventory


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


def _check_room(places: Places, inventory: Inventory) -> int:
    """Gives the bytes on the main device, which are checked with the KV pool."""
    sizes = inventory.sizes()
    for ops, size in sizes.items():
        log.info("the weights take %.1f MiB on %s", size / 2**20, ops.device)
        if ops is not places.main and size > (free := places.devices[ops].free_bytes()):
            raise StartupError(
                f"too little memory on {ops.device}: --rules puts {size / GIB:.1f} GiB there, "
                f"but {free / GIB:.1f} GiB is free"
            )
    return sizes[places.main]


def _fill(
    holdings: Holdings, inventory: Inventory, files: Identity, entry: CacheEntry | None, ranks: int
) -> None:
    is_cached = entry and entry.read()
    if not is_cached:
        _write_matrices(holdings, inventory)
    files.check()
    if entry and not is_cached:
        entry.write(ranks)


def _write_matrices(holdings: Holdings, inventory: Inventory) -> None:
    items = inventory.matrices.items()
    total = sum(item.values for name, item in items if name not in inventory.twins)
    progress = tqdm(None, "Loading", total, leave=False, unit="", unit_scale=True, delay=2)
    # The threads meet after each small op, so one that has lost its core would hold up all.
    torch.set_num_threads(max(1, (threads := torch.get_num_threads()) // 2))
    try:
        for count in holdings.write_matrices(inventory):
            progress.update(count)
    finally:
        progress.close()
        torch.set_num_threads(threads)
