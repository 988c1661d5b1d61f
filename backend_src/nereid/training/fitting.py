"""Fits a student to the teacher's distributions over the corpus."""

import random

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from nereid.training.corpus import Transcript
from nereid.training.student import Student, Teacher, TrainingBatch, ahead

TEXTS_IN_A_STEP = 2
# The rate is divided by the width, because a step changes an output by the sum over its inputs.
LEARNING_RATE = 1.0
WEIGHT_DECAY = 0.1
# A guess is right only if it is the very token, so the teacher's favourite is stressed.
TEACHER_TEMPERATURE = 0.7
STATE_WEIGHT = 5.0
DEPTH_DISCOUNT = 0.7


def fit(
    student: Student, teacher: Teacher, texts: list[Transcript], epochs: int, title: str
) -> None:
    by_length = sorted(texts, key=lambda text: len(text.tokens))
    groups = [by_length[i : i + TEXTS_IN_A_STEP] for i in range(0, len(texts), TEXTS_IN_A_STEP)]
    rng = random.Random(0)
    steps = [group for _ in range(epochs) for group in rng.sample(groups, len(groups))]
    rate = LEARNING_RATE / teacher.spec.hidden_size
    optimizer = torch.optim.AdamW(
        student.parameters(), rate, (0.9, 0.95), weight_decay=WEIGHT_DECAY, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1 - step / len(steps))
    )
    head = teacher.short_head / TEACHER_TEMPERATURE
    with torch.enable_grad(), tqdm(steps, title, unit="step") as progress:
        for group in progress:
            loss = _loss(student, teacher, head, make_training_batch(group, teacher))
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(student.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            progress.set_postfix(loss=f"{loss.item():.2f}", refresh=False)


def make_training_batch(texts: list[Transcript], teacher: Teacher) -> TrainingBatch:
    def padded(rows: list[Tensor]) -> Tensor:
        return pad_sequence(rows, batch_first=True).to(teacher.head.device)

    values, hidden = padded([text.states for text in texts]).float(), teacher.spec.hidden_size
    return TrainingBatch(
        tokens=padded([torch.tensor(text.tokens[1:]) for text in texts]),
        states=values[..., :hidden],
        taps=values[..., hidden:],
        starts=padded([torch.arange(len(t.states)) >= t.prompt_length - 1 for t in texts]),
    )


def _loss(student: Student, teacher: Teacher, head: Tensor, batch: TrainingBatch) -> Tensor:
    # A text's starts are consecutive rows, so a later state's row is found by adding.
    states = batch.states[batch.starts]
    wanted = F.linear(states, head).softmax(1)
    total = states.new_zeros(())
    for depth, guess in enumerate(student.guesses(batch)):
        later = depth + 1
        fits = ahead(F.pad(batch.starts, (0, later)), later)[:, :-later][batch.starts]
        rows = fits.nonzero()[:, 0]
        losses = F.cross_entropy(guess.logits[rows], wanted[rows + later], reduction="none")
        if guess.state is not None:
            errors = (guess.state[rows] - states[rows + later]) / teacher.state_sizes
            losses = losses + STATE_WEIGHT * errors.square().mean(1)
        total = total + DEPTH_DISCOUNT**depth * losses.sum() / len(states)
    return total
