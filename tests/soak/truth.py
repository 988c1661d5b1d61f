"""A tiny random model, and what transformers makes it say."""

import random
from dataclasses import dataclass

import torch

from support.models import PASSAGE, save_tiny, sentencepiece_style_tokenizer, user

FIRST_LETTER = 259  # before it come the special tokens and the bytes
NEAR_TIE = 1e-3


@dataclass
class Case:
    prompt: str | list
    ids: list[int]  # greedy, up to the first choice that rounding could turn
    texts: list[str]  # of the first 0, 1, 2... of them


class Truth:
    def __init__(self, folder):
        self._tokenizer = sentencepiece_style_tokenizer()
        self._model = save_tiny(folder, max_position_embeddings=8192)
        # Random bytes are not text, and decoders differ in how they show them.
        self._model.lm_head.weight.data[:FIRST_LETTER] = 0
        self._model.save_pretrained(folder)
        choices = random.Random(0)

        def text():
            start = choices.randrange(len(PASSAGE) - 200)
            return PASSAGE[start : start + choices.choice([5, 20, 60, 200])].strip().lower()

        self.plain = [self._case(text(), 24) for _ in range(24)]
        self.chats = [self._case(user(text()), 24) for _ in range(8)]
        self.long = [self._case(text(), 300) for _ in range(2)]
        self.conversations = [self._conversation(text(), text(), text()) for _ in range(5)]

    def _conversation(self, *questions):
        turns, transcript = [], []
        for question in questions:
            transcript = [*transcript, *user(question)]
            turns.append(self._case(transcript, 10))
            transcript = [*transcript, {"role": "assistant", "content": turns[-1].texts[-1]}]
        return turns

    @torch.no_grad()
    def _case(self, prompt, count):
        tokenizer, is_chat = self._tokenizer, isinstance(prompt, list)
        if is_chat:
            start = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_dict=False
            )
        else:
            start = tokenizer.encode(prompt)
        ids = []
        while len(ids) < count:
            best = self._model(torch.tensor([start + ids])).logits[0, -1].topk(2)
            if best.values[0] - best.values[1] < NEAR_TIE:
                break
            ids.append(best.indices[0].item())
        before = len(tokenizer.decode(start))
        texts = [tokenizer.decode(start + ids[:n])[before:] for n in range(len(ids) + 1)]
        assert len(ids) > 1
        return Case(prompt, ids, texts)
