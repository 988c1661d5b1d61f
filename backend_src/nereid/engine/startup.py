"""Builds a warm engine from a checkpoint, or says why the machine cannot hold it."""

import logging

from msgspec import structs

from nereid import devices
from nereid.engine.core import Engine
from nereid.engine.rules import Rules, read_defaults
from nereid.engine.runner import Runner
from nereid.engine.search.grammar import Grammars
from nereid.engine.speculation.cost import StepCost
from nereid.engine.speculation.loading import DrafterMaker, open_drafter
from nereid.engine.speculation.speculator import Speculator
from nereid.errors import StartupError
from nereid.model.checkpoint import Checkpoint
from nereid.model.loader import load_decoder
from nereid.ops.interface import PAGE_SIZE, Ops
from nereid.settings import Settings
from nereid.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

GIB = 1 << 30
# A CPU shares its memory with other programs, and is too slow to use a large pool.
CPU_POOL_BYTES = 2 * GIB


def start_engine(
    settings: Settings, checkpoint: Checkpoint, make_drafter: DrafterMaker | None = None
) -> Engine:
    spec = checkpoint.spec
    defaults = read_defaults(checkpoint.generation_config)
    if settings.draft_model:
        make_drafter = open_drafter(settings.draft_model, settings.speculation, checkpoint)
    elif settings.speculation in ("draft", "medusa", "eagle", "redrafter") and not make_drafter:
        raise StartupError(f"--speculation {settings.speculation} needs a --draft-model")
    ops = devices.choose_ops(settings, checkpoint.dtype)
    page_count = _pool_tokens(settings, checkpoint, ops) // PAGE_SIZE
    decoder = load_decoder(spec, checkpoint.weights, ops)
    drafter = make_drafter(decoder, page_count) if make_drafter else None
    runner = Runner(decoder, page_count, drafter.taps if drafter else ())
    # This is the warm-up too: the first steps start threads and touch memory.
    cost = StepCost.measure(runner)
    log.info("a step takes %.1f ms for one token, and %.1f for eight", *1000 * cost.seconds([1, 8]))
    speculator = Speculator(cost, drafter)
    rules = Rules(
        vocab_size=spec.vocab_size,
        context_length=spec.context_length,
        pool_tokens=page_count * PAGE_SIZE,
        eos_ids=checkpoint.eos_ids,
        defaults=structs.replace(
            defaults, speculation=settings.speculation, draft_length=settings.draft_length
        ),
        samples_by_default=bool(checkpoint.generation_config.get("do_sample")),
        speculations=speculator.names,
        tokenizer=Tokenizer(checkpoint.tokenizer) if checkpoint.tokenizer else None,
    )
    log.info(
        "loaded %s in %s on %s (%s); context %d tokens, KV pool %d tokens; speculation %s%s",
        settings.model,
        str(ops.dtype).removeprefix("torch."),
        ops.device,
        ops.description,
        rules.context_length,
        rules.pool_tokens,
        settings.speculation,
        f", with {drafter.name} weights" if drafter else "",
    )
    eos_ids = sorted(token for token in checkpoint.eos_ids if 0 <= token < spec.vocab_size)
    grammars = Grammars(checkpoint.tokenizer, spec.vocab_size, eos_ids)
    return Engine(settings, runner, rules, grammars, speculator)


def _pool_tokens(settings: Settings, checkpoint: Checkpoint, ops: Ops) -> int:
    spec = checkpoint.spec
    free = devices.free_bytes(ops.device)
    weight_bytes = checkpoint.weights.parameter_count * ops.dtype.itemsize
    token_bytes = spec.kv_values_per_token * ops.dtype.itemsize
    tokens = settings.kv_cache_tokens
    if tokens is None:
        on_cpu = ops.device.type == "cpu"
        tokens = int((free - weight_bytes) * (0.5 if on_cpu else 0.8)) // token_bytes
        if on_cpu:
            tokens = min(tokens, max(CPU_POOL_BYTES // token_bytes, spec.context_length))
        whole_context = spec.context_length + -spec.context_length % PAGE_SIZE
        tokens = max(PAGE_SIZE, min(tokens, settings.max_batch_size * whole_context))
    if weight_bytes + tokens * token_bytes > free:
        raise StartupError(
            f"too little memory on {ops.device}: the weights need {weight_bytes / GIB:.1f} GiB and "
            f"a KV pool of {tokens} tokens {tokens * token_bytes / GIB:.1f} GiB, but "
            f"{free / GIB:.1f} GiB is free; lower --kv-cache-tokens or choose a smaller model"
        )
    return tokens
