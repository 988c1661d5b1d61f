"""Puts a checkpoint's weights on a device, at start-up and for an update."""

import logging
from collections.abc import Iterator

from torch import Tensor
from tqdm import tqdm

from nereid.devices import Device
from nereid.devices.places import Places
from nereid.engine.memory import GIB, pool_pages
from nereid.errors import StartupError
from nereid.model.checkpoint import Checkpoint
from nereid.model.holdings import Holdings
from nereid.model.inventory import Inventory
from nereid.model.network import Network
from nereid.model.policy import Policy
from nereid.model.rules import read_rules
from nereid.model.shard import WHOLE, Shard

log = logging.getLogger(__name__)


class Loaded:
    """One rank's model, and how many pages of KV fit beside it."""

    def __init__(self, device: Device, checkpoint: Checkpoint, shard: Shard = WHOLE) -> None:
        self._device, self._shard, spec = device, shard, checkpoint.spec
        places = Places(device, checkpoint.dtype)
        self._policy = _policy(device, places, spec.names.prefix)
        inventory = Inventory(checkpoint, places.main, self._policy, shard)
        if not shard.rank:  # the others lack some modules
            self._policy.check_all_used([m for i in inventory.matrices.values() for m in i.modules])
        _check_formats(device, inventory)
        twins = set(filter(inventory.is_twin, inventory.matrices))
        weight_bytes = _check_room(places, inventory, twins)
        self.page_count = pool_pages(device, places.main, shard.narrow(spec), weight_bytes)

        choices = {name: item.choice for name, item in inventory.matrices.items()}
        holdings = Holdings(places.joined(), places.main, choices, twins)
        network = checkpoint.build(spec, checkpoint.weights, holdings, shard)
        _fill(holdings, inventory)
        del holdings
        self.network: Network = device.prepare(network)

    def plan_update(self, weights: str | dict[str, Tensor]) -> Iterator[None]:
        """Checks a checkpoint's or a dict's tensors at once, and raises InvalidRequest if it must.

        Iterating replaces the weights in place, a little at a time.
        """
        raise NotImplementedError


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


def _fill(holdings: Holdings, inventory: Inventory) -> None:
    total = sum(i.values for name, i in inventory.matrices.items() if name not in holdings.twins)
    with tqdm(None, "Loading", total, leave=False, unit="", unit_scale=True, delay=2) as progress:
        for count in holdings.write_matrices(inventory):
            progress.update(count)
