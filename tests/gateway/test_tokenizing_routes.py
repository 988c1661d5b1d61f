"""The routes that only tokenize must send Triton the prompt that would be answered."""

import asyncio
from dataclasses import replace

import pytest

from nereid.errors import InvalidRequest
from nereid.gateway.admission import QueueLimit
from nereid.gateway.anthropic import routes as messages
from nereid.gateway.model import ServedModel
from nereid.gateway.openai import chat, render, tokens
from nereid.gateway.workers import Workers
from support.replies import card_of, context_for

DATA_URL = "data:image/png;base64,AAAA"
OPENAI_IMAGE = {"type": "image_url", "image_url": {"url": DATA_URL}}
ANTHROPIC_IMAGE = {"type": "image", "source": {"type": "url", "url": DATA_URL}}


class Sent(Exception):
    """Ends a route at its call to Triton, and holds the prompt and the options."""


class RecordingModel:
    def __init__(self):
        self.client = self

    async def card(self):
        return replace(card_of(), max_images=1, max_image_bytes=100)

    async def tokenize(self, prompt, options):
        raise Sent(prompt, options)

    async def run(self, prompts, options, arrived, stream):
        raise Sent(*prompts, options)


def sent_by(route, body, option):
    with pytest.raises(Sent) as sent:
        asyncio.run(route(context_for(body, RecordingModel())))
    prompt, options = sent.value.args
    return prompt, options.get(option)


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("route", "image"),
    [
        (chat.chat, OPENAI_IMAGE),
        (render.render_chat, OPENAI_IMAGE),
        (tokens.tokenize, OPENAI_IMAGE),
        (messages.create, ANTHROPIC_IMAGE),
        (messages.count_tokens, ANTHROPIC_IMAGE),
    ],
)
def test_a_chat_keeps_its_images(route, image):
    prompt, images = sent_by(route, user([image]), "images")
    assert (prompt, images) == (user([{"type": "image"}])["messages"], [DATA_URL.encode()])


@pytest.mark.parametrize("prompt", ["a" * 60, user("a" * 60)["messages"]], ids=["text", "chat"])
def test_too_many_prompt_log_probs_are_refused_before_the_prompt_runs(prompt):
    class Client:
        probe = None  # nothing is sent

        async def describe(self, timeout):
            return replace(card_of(), max_reply_log_probs=100)

        async def tokenize(self, prompt, options):
            return [1] * 60

    options = {"return_prompt_log_probs": True, "num_return_sequences": 1, "num_top_log_probs": 1}
    model = ServedModel(Client(), QueueLimit(Workers()))
    with pytest.raises(InvalidRequest, match="max-reply-log-probs"):
        asyncio.run(model.run([prompt], options, arrived=0, stream=False))
