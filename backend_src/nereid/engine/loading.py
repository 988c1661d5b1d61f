"""Puts a checkpoint's weights on a device, at start-up and for an update."""

import gc
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from nereid.devices import Device
from nereid.devices.base import GIB
from nereid.devices.places import Places
from nereid.engine.checks.kernels import check_kernels
from nereid.engine.images.loading import load_tower
from nereid.engine.lora.room import lora_room
from nereid.engine.memory import NO_DRAFTER, DrafterFootprint, pool_size
from nereid.errors import InvalidRequest, StartupError
from nereid.model.checkpoint import Checkpoint
from nereid.model.extents import FileStamps
from nereid.model.lora.buffers import LoraBuffers
from nereid.model.network import Network
from nereid.model.replacement import ReplacementWeights
from nereid.model.shard import WHOLE, Shard
from nereid.model.weights.fill import WeightBuffers
from nereid.model.weights.plan import LoadPlan
from nereid.model.weights.policy import PlacementPolicy
from nereid.model.weights.rules import read_rules
from nereid.model.weights.weight_cache import CacheEntry, cache_folder
from nereid.progress import Progress

log = logging.getLogger(__name__)


class LoadedModel:
    """One rank's model, and how much cache fits beside it."""

    def __init__(
        self,
        device: Device,
        checkpoint: Checkpoint,
        shard: Shard = WHOLE,
        drafter: DrafterFootprint = NO_DRAFTER,
    ) -> None:
        self._shard, self._replacements = shard, ReplacementWeights(checkpoint)
        # Other ops may want other layouts and another pool, so a failed check means a new load.
        while not self._load(
            device, replace(checkpoint, weights=copy(checkpoint.weights)), drafter
        ):
            gc.collect()

    def _load(self, device: Device, checkpoint: Checkpoint, drafter: DrafterFootprint) -> bool:
        """Gives False if a kernel failed its check. The device then avoids it in the next load."""
        spec, files, shard = checkpoint.spec, FileStamps(checkpoint.weights.paths), self._shard
        places = Places(device, checkpoint.dtype)
        plan = _plan_load(device, places, checkpoint, shard)
        # The tower is loaded first, because the pool is sized from the memory that is left.
        self.tower = None if shard.rank else load_tower(device, checkpoint, places.main.dtype)
        self._policy = plan.policy  # so that an update stacks the same modules
        weight_bytes = _check_room(places, plan)
        if room := lora_room(device.settings, checkpoint):
            weight_bytes += (size := room.values(plan.projections) * places.main.dtype.itemsize)
            log.info("%d LoRA slots of rank %d take %.1f MiB", room.slots, room.rank, size / 2**20)
        self.pool = pool_size(device, places.main, spec, weight_bytes, drafter, shard)

        folder = cache_folder(device.settings.weight_cache, plan, checkpoint.weights)
        buffers = WeightBuffers(places.joined(), plan)
        self.lora = LoraBuffers(places.main, room, plan.projections, spec.names) if room else None
        buffers.low_ranks = self.lora.low_ranks if self.lora else {}
        network = checkpoint.build(spec, checkpoint.weights, buffers, shard)
        read_as = checkpoint.weights.read_as
        entry = CacheEntry.of(folder, files, read_as, spec, shard, buffers) if folder else None
        _fill(buffers, plan, files, entry, shard.count)
        if device.settings.check_kernels and not _kernels_pass(network, places):
            return False
        self._ops = places.main
        self._buffers = None if device.converts_weights else buffers
        del buffers, entry  # so that a device frees each weight as it converts it
        self.network: Network = device.prepare(network)
        return True

    def plan_update(self, weights: str | dict[str, Tensor]) -> Iterator[None]:
        """Checks a checkpoint's or a dict's tensors, and raises InvalidRequest if they do not fit.

        Iterating over the result replaces the weights in place, a little at a time.
        """
        if not self._buffers:
            raise InvalidRequest("weights that QUANT_CONFIG has converted cannot be replaced")
        try:
            checkpoint = self._replacements.open(weights)
            files = FileStamps(checkpoint.weights.paths if isinstance(weights, str) else [])
            plan = checkpoint.plan(self._ops, self._policy, self._shard)
            self._buffers.check_fits(plan)
            tower_writes = self.tower.plan_update(checkpoint.weights) if self.tower else iter(())
        except Exception as cause:  # the libraries raise many types for a bad config
            raise InvalidRequest(f"the weights are unchanged: {cause}") from cause
        return chain(tower_writes, _replace(self._buffers, plan, files))


def _kernels_pass(network: Network, places: Places) -> bool:
    with _half_the_threads():
        findings = check_kernels(network, places.devices)
    verdicts = [places.devices[ops].accepts(ops, own) for ops, own in findings.items()]
    return all(verdicts)


def _replace(buffers: WeightBuffers, plan: LoadPlan, files: FileStamps) -> Iterator[None]:
    files.check()
    buffers.rewrite_constants(plan)
    for _ in buffers.write_matrices(plan):
        yield
    files.check()


def _plan_load(device: Device, places: Places, checkpoint: Checkpoint, shard: Shard) -> LoadPlan:
    policy = _policy(device, places, checkpoint.spec.names.prefix)
    plan = checkpoint.plan(places.main, policy, shard)
    if not shard.rank:  # the other ranks lack some modules
        policy.check_all_used([m for item in plan.matrices.values() for m in item.modules])
    _check_formats(device, plan)
    if not shard.rank:
        _log_widenings(plan)
    if device.settings.int8_activations is None and _kept_as_stored(plan):
        for ops in places.devices:
            ops.int8_activations = ops.is_faster_in_int8
    return plan


def _policy(device: Device, places: Places, prefix: str) -> PlacementPolicy:
    settings = device.settings
    rules = read_rules(settings.rules) if settings.rules else []
    askers = [rule.title for rule in rules if rule.precision == "fp8"]
    if not device.has_fp8 and (askers or settings.quantize == "fp8"):
        asker = askers[0] if askers else "--quantize"
        raise StartupError(f"{asker}: fp8 needs a CUDA device of sm_89 or later")
    return PlacementPolicy(places.main, settings.quantize, rules, places.ops_on, prefix)


def _check_formats(device: Device, plan: LoadPlan) -> None:
    settings, items = device.settings, plan.matrices.values()
    formats = [item.placement.format for item in items if item.placement.format]
    if device.converts_weights and (formats or settings.rules):
        raise StartupError("QUANT_CONFIG cannot go with --quantize, --rules or a quantized file")
    if settings.int8_activations and all(format.is_float for format in formats):
        raise StartupError(
            "--int8-activations needs integer weights: add --quantize int8 or int4, or serve a "
            "checkpoint with such weights"
        )
    if settings.quantize and (kept := _kept_as_stored(plan)):
        log.warning(
            "--quantize %s does not apply to %d of %d matrices, which come quantized; "
            "only --rules can round them again",
            *(settings.quantize, len(kept), len(items)),
        )


def _log_widenings(plan: LoadPlan) -> None:
    counts: Counter[str] = Counter()
    for item in plan.matrices.values():
        if item.placement.format == item.stack[0].format:
            counts.update({how for source in item.stack for how in source.widenings})
    for how, count in sorted(counts.items()):
        log.warning("%d of %d matrices are larger than stored: %s", count, len(plan.matrices), how)


def _kept_as_stored(plan: LoadPlan) -> list[str]:
    """The matrices that come quantized, and are not rounded again."""
    items = plan.matrices.items()
    return [key for key, i in items if i.stack[0].format == i.placement.format is not None]


def _check_room(places: Places, plan: LoadPlan) -> int:
    """Checks that the other devices have room. Gives the bytes that go on the main device."""
    sizes = plan.sizes()
    for ops, size in sizes.items():
        log.info("the weights take %.1f MiB on %s", size / 2**20, ops.device)
        if ops is not places.main and size > (free := places.devices[ops].free_bytes()):
            raise StartupError(
                f"too little memory on {ops.device}: --rules puts {size / GIB:.1f} GiB there, "
                f"but {free / GIB:.1f} GiB is free"
            )
    return sizes[places.main]


def _fill(
    buffers: WeightBuffers, plan: LoadPlan, files: FileStamps, entry: CacheEntry | None, ranks: int
) -> None:
    is_cached = entry and entry.read()
    if not is_cached:
        _write_matrices(buffers, plan)
    files.check()
    if entry and not is_cached:
        entry.write(ranks)


def _write_matrices(buffers: WeightBuffers, plan: LoadPlan) -> None:
    items = plan.matrices.items()
    total = sum(item.values for name, item in items if name not in plan.shared)
    progress = Progress(None, "Loading", total, unit="", unit_scale=True)
    with progress, _half_the_threads():
        for count in buffers.write_matrices(plan):
            progress.update(count)


@contextmanager
def _half_the_threads() -> Iterator[None]:
    """Leaves cores free: torch's threads wait for each other, so one without a core stalls all."""
    torch.set_num_threads(max(1, (threads := torch.get_num_threads()) // 2))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
