"""Builds a warm engine from a checkpoint."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NoReturn

from msgspec import structs

from nereid.devices import Device
from nereid.devices.tenstorrent import Tenstorrent
from nereid.engine.budget import LEAST_WORK, PrefillBudget
from nereid.engine.core import Engine
from nereid.engine.defaults import Defaults
from nereid.engine.images.encoder import ImageEncoder
from nereid.engine.images.loading import with_images
from nereid.engine.loading import LoadedModel
from nereid.engine.lora.catalog import LoraCatalog
from nereid.engine.memory import NO_DRAFTER
from nereid.engine.monitor import StepMonitor
from nereid.engine.pages import PagePool
from nereid.engine.ranks.group import own_device
from nereid.engine.ranks.leader import Leader, LeadingRunner
from nereid.engine.request import AttentionWindow
from nereid.engine.runners.base import Runner
from nereid.engine.runners.factory import make_runner
from nereid.engine.runners.tenstorrent import TenstorrentRunner
from nereid.engine.scheduler import Scheduler
from nereid.engine.search.branch import Branch
from nereid.engine.search.grammar import Grammars
from nereid.engine.speculation.cost import StepCost
from nereid.engine.speculation.drafter import LevelDrafter
from nereid.engine.speculation.loading import KINDS, open_drafter
from nereid.engine.speculation.mtp import Mtp
from nereid.engine.speculation.mtp_loading import with_mtp_if_used
from nereid.engine.speculation.speculator import Speculator
from nereid.engine.updates import NewWeights, UpdatePlanner
from nereid.engine.validator import RequestValidator
from nereid.errors import InvalidRequest, StartupError
from nereid.model.checkpoint import Checkpoint
from nereid.model.decoder import Decoder
from nereid.model.shard import Shard
from nereid.model.spec import DecoderSpec
from nereid.model.vision import VisionTower
from nereid.progress import Progress
from nereid.settings import Settings
from nereid.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def start_engine(
    settings: Settings,
    checkpoint: Checkpoint,
    drafter: LevelDrafter | None = None,
    replica: int = 0,
    on_broken: Callable[[str], object] = log.error,
) -> Engine:
    """Loads the model, sizes its pools and warms it up.

    A `drafter` that is given takes the place of `--draft-model`. If a rank dies, `on_broken` is
    called with the cause, on another thread.
    """
    defaults = Defaults.read(checkpoint.generation_config, settings)
    device = own_device(settings, replica, rank=0)
    settings, checkpoint = device.settings, checkpoint.within_context(device.settings)
    monitor, window = StepMonitor(device, replica), _window(settings, checkpoint.spec)
    checkpoint = with_mtp_if_used(checkpoint, device, has_drafter=drafter is not None)
    checkpoint = with_images(checkpoint, settings)
    runner, drafter, plan_update, tower = _load(device, checkpoint, drafter, replica, on_broken)
    cost = _warm_up(device, runner, drafter)
    speculator = Speculator(cost, drafter, runner.can_draw)
    validator = _validator(settings, checkpoint, defaults, window, runner, speculator)
    if window and window.size > validator.pool_tokens:
        raise StartupError(
            f"--attention-window is over the KV pool, {validator.pool_tokens} tokens"
        )
    log.info(
        "context %d tokens, KV pool %d tokens%s; speculation %s%s",
        validator.context_length,
        runner.cache_tokens,
        f" and {runner.state_count} recurrent states" if runner.state_count else "",
        validator.defaults.options.speculation,
        f", with {drafter.name} weights" if drafter else "",
    )
    vocab_size = checkpoint.spec.vocab_size
    eos_ids = sorted(token for token in checkpoint.eos_ids if 0 <= token < vocab_size)
    grammars = Grammars(validator.tokenizer, vocab_size, eos_ids, settings.batch_size)
    scheduler = Scheduler[Branch](
        PagePool(runner.page_count, runner.can_reuse_prefixes),
        runner.page_size,
        settings.batch_size,
        runner.can_chunk,
        runner.windows,
        checkpoint.spec.attention_cost_position,
        runner.state_count,
    )
    # A static step costs a whole bucket, however few tokens it has.
    least = 2 * settings.prompt_bucket if device.is_static else LEAST_WORK
    budget = PrefillBudget(settings.prefill_tokens, cost.of, least)
    images = ImageEncoder(device, tower, scheduler) if tower else None
    return Engine(
        settings,
        runner,
        scheduler,
        budget,
        validator,
        grammars,
        speculator,
        monitor,
        plan_update,
        images,
    )


def _load(
    device: Device,
    checkpoint: Checkpoint,
    drafter: LevelDrafter | None,
    replica: int,
    on_broken: Callable[[str], object],
) -> tuple[Runner, LevelDrafter | None, UpdatePlanner, VisionTower | None]:
    settings = device.settings
    if isinstance(device, Tenstorrent):
        if settings.has_lora:
            raise StartupError("LoRA is not for Tenstorrent's models, which take no adapters")
        return TenstorrentRunner(device, checkpoint), None, _refuse_update, None
    opened = None
    if settings.draft_model:
        opened = open_drafter(settings.draft_model, checkpoint, device)
    elif settings.speculation in KINDS and not drafter:
        raise StartupError(f"--speculation {settings.speculation} needs a --draft-model")
    leader = None
    if settings.tensor_parallel > 1:
        checkpoint.spec.cache_of(Shard(0, settings.tensor_parallel))  # refuses too many ranks
        leader = Leader(device, replica, on_broken)
    with ExitStack() as on_failure:
        if leader:
            on_failure.callback(leader.close)
        load = leader.load if leader else LoadedModel
        loaded = load(device, checkpoint, drafter=opened.footprint if opened else NO_DRAFTER)
        decoder, pool = loaded.network, loaded.pool
        ops, dtype = decoder.ops, str(decoder.ops.dtype).removeprefix("torch.")
        log.info("loaded %s in %s on %s (%s)", settings.model, dtype, ops.device, ops.description)
        if opened:
            drafter = opened.load(decoder, pool)
        elif isinstance(decoder, Decoder) and decoder.mtp:
            drafter = Mtp(decoder, pool.pages)
        runner = make_runner(
            device, decoder, pool, drafter.taps if drafter else (), lora=loaded.lora
        )
        on_failure.pop_all()
    if leader:
        return (
            LeadingRunner(runner, leader),
            drafter,
            partial(leader.plan_update, loaded),
            loaded.tower,
        )
    return runner, drafter, loaded.plan_update, loaded.tower


def _refuse_update(weights: NewWeights) -> NoReturn:
    raise InvalidRequest("this server's device cannot replace its weights")


def _window(settings: Settings, spec: DecoderSpec) -> AttentionWindow | None:
    if (size := settings.attention_window) is None:
        return None
    if spec.learned_positions:
        raise StartupError("--attention-window is not for a model with learned positions")
    if spec.cache.state_values:
        raise StartupError(
            "--attention-window is not for a model with recurrent layers, whose state cannot "
            "forget chosen tokens"
        )
    if size > spec.context_length:
        raise StartupError(f"--attention-window {size} is over the context, {spec.context_length}")
    if 2 * settings.sink_tokens > size:
        raise StartupError(f"--sink-tokens may take up half of the window, {size // 2}")
    return AttentionWindow(size, settings.sink_tokens)


def _warm_up(device: Device, runner: Runner, drafter: LevelDrafter | None) -> StepCost:
    runners = [runner, *([drafter.runner] if drafter and drafter.runner else [])]
    shapes = [(each, shape) for each in runners for shape in range(each.shape_count)]
    started = time.monotonic()
    for done, (each, shape) in enumerate(Progress(shapes, "Warming up")):
        if time.monotonic() - started >= device.settings.warmup_seconds:
            log.warning("--warmup-seconds ran out after %d of %d shapes", done, len(shapes))
            return StepCost.assumed()
        each.warm(shape)
    if shapes:
        seconds, graphs = time.monotonic() - started, device.graph_count
        log.info("warmed %d shapes in %.0f s, making %d graphs", len(shapes), seconds, graphs)
    if not runner.gives_hidden_states:
        return StepCost.assumed()
    # With dynamic shapes this is the whole warm-up: the first steps start threads and touch memory.
    cost = StepCost.measure(runner)
    one, eight = 1000 * cost.of(1), 1000 * cost.of(8)
    log.info("a step takes %.1f ms for one token, and %.1f for eight", one, eight)
    return cost


def _validator(
    settings: Settings,
    checkpoint: Checkpoint,
    defaults: Defaults,
    window: AttentionWindow | None,
    runner: Runner,
    speculator: Speculator,
) -> RequestValidator:
    speculations, lacking = speculator.names, []
    if not runner.can_move:
        lacking += ["beam_width", "num_return_sequences"]
    if not runner.gives_hidden_states:
        lacking += ["return_prompt_log_probs", "draft_input_ids"]
        speculations = ["off"]
        defaults = replace(defaults, options=structs.replace(defaults.options, speculation="off"))
    return RequestValidator(
        vocab_size=checkpoint.spec.vocab_size,
        context_length=checkpoint.spec.context_length,
        pool_tokens=runner.longest(1 + settings.prefill_tokens),
        eos_ids=checkpoint.eos_ids,
        defaults=defaults,
        speculations=speculations,
        tokenizer=Tokenizer(checkpoint.tokenizer) if checkpoint.tokenizer else None,
        loras=LoraCatalog(settings),
        lacking=tuple(lacking),
        window=window,
        two_way_images=bool(checkpoint.spec.images and checkpoint.spec.images.two_way),
    )
