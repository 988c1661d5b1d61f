"""Compares packed, chunked steps with the eager model, which is the same modules and weights.

Attention is in float32 on both sides, and each layer goes on from the eager model's result. So
rounding does not build up, and the check is about as sharp in bfloat16 as in float32.
"""

import random
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nereid.errors import StartupError
from nereid.model.transformers_fallback.packed_model import PackedModel
from nereid.ops.interface import PAGE_SIZE, Batch, Ops
from nereid.ops.reference import ReferenceOps

LENGTHS = (19, 11)  # of two sequences
CHUNKS = (5, 1, 2, 3)  # short, so that most tokens depend on an earlier step
PAGES = 2  # for each sequence
# Of the rows, this share must agree. In a few, rounding may tip the choice of an expert.
SHARE = 0.8
Chunk = tuple[int, range]  # a sequence, and positions in it


def check_against_eager(packed: PackedModel, ops: Ops) -> None:
    """Raises if packed steps give other results than transformers' own forward pass."""
    spec, pick = packed.probe.spec, random.Random(0)
    ids = [pick.choices(range(spec.vocab_size), k=min(n, spec.context_length)) for n in LENGTHS]
    is_rounded = ops.dtype != torch.float32 or ops.int8_activations
    with torch.no_grad():
        ops.begin(_batch(ids, [(0, range(len(ids[0])))], ops.device))
        eager = [_run_eager(packed, torch.tensor([own], device=ops.device)) for own in ids]
        errors = _run_paged(packed, ops, ids, eager)
    for name, rows in errors.items():
        error = float(torch.cat(rows).quantile(SHARE))
        if not error <= (5e-3 if is_rounded else 1e-3):
            raise StartupError(f"in packed steps its {name} is {error:.1%} off the eager model's")


def _run_eager(packed: PackedModel, tokens: Tensor) -> dict[str, Tensor]:
    results: dict[str, Tensor] = {}
    with _watching(packed, lambda name, rows: results.update({name: rows.clone()})):
        results["output"] = packed.skeleton.model(input_ids=tokens, use_cache=False).logits[0]
    return results


def _run_paged(
    packed: PackedModel, ops: Ops, ids: list[list[int]], eager: list[dict[str, Tensor]]
) -> dict[str, list[Tensor]]:
    exact = ReferenceOps(ops.device, torch.float32)
    attentions = list(packed.probe.attentions.values())
    cache = exact.kv_cache(len(attentions), PAGES * len(ids), attentions[0])
    errors: dict[str, list[Tensor]] = {name: [] for name in eager[0]}

    def run(step: list[Chunk]) -> None:
        def correct(name: str, rows: Tensor) -> None:
            wanted = torch.cat([eager[own][name][at.start : at.stop] for own, at in step])
            error, size = (each.flatten(1).norm(dim=1) for each in (rows - wanted, wanted))
            errors[name].append(error / (size + 1e-20))
            rows.copy_(wanted)

        ops.begin(batch := _batch(ids, step, ops.device))
        with _watching(packed, correct):
            states = packed.states(
                batch, lambda n, how, qkv: exact.attend(qkv, how, cache[n], batch)
            )
        correct("output", packed.logits(states))

    left = [range(len(own)) for own in ids]
    for turn in range(max(LENGTHS)):
        sizes = [CHUNKS[(turn + own) % len(CHUNKS)] for own in range(len(ids))]
        if step := [(own, rest[: sizes[own]]) for own, rest in enumerate(left) if rest]:
            run(step)
        left = [rest[size:] for rest, size in zip(left, sizes, strict=True)]
    return errors


def _watching(packed: PackedModel, watch: Callable[[str, Tensor], None]) -> ExitStack:
    """Shows `watch` the rows that each attention module gives, and each layer around one."""

    def hook(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        rows = output if isinstance(output, Tensor) else output[0]
        watch(name, rows.movedim(-2, 0))  # a layer may carry several residual streams

    model, hooks = packed.skeleton.model, ExitStack()
    for attention in packed.probe.attentions:
        path = attention.split(".")
        layers = [".".join(path[: n + 1]) for n, part in enumerate(path) if part.isdigit()]
        for name in {attention, *layers[:1]}:
            hooks.enter_context(
                model.get_submodule(name).register_forward_hook(partial(hook, name))
            )
    return hooks


def _batch(ids: list[list[int]], step: list[Chunk], device: torch.device) -> Batch:
    placed = partial(torch.tensor, dtype=torch.int32, device=device)
    rows = [(own, position) for own, at in step for position in at]
    return Batch(
        tokens=placed([ids[own][position] for own, position in rows]),
        positions=placed([position for _, position in rows]),
        slots=placed([own * PAGES * PAGE_SIZE + position for own, position in rows]),
        output_rows=placed(range(len(rows))),
        pages=placed(range(PAGES * len(ids))),
        spans=placed(
            [
                (rows.index((own, at.start)), len(at), at.start, own * PAGES, at.stop, 0)
                for own, at in step
            ]
        ),
        parents=placed([]),
        ancestors=placed([(0, 0)] * len(rows)),
        longest=max(len(at) for _, at in step),
    )
