"""Prompts to make the model talk: a user's file, or some tasks crossed with some topics."""

import random
from pathlib import Path

import msgspec

from nereid.errors import InvalidRequest, StartupError
from nereid.text.prompts import check_messages
from nereid.text.template import Message

Prompt = str | list[Message]

TASKS = """Explain {} to a beginner.|Write a short story about {}.|List five facts about {}.
What is the history of {}?|Write an email to a friend about {}.|Give me some advice on {}.
What are the pros and cons of {}?|Write a poem about {}.|Why should anyone care about {}?
Describe {} in a few paragraphs.|How can I learn more about {}?|Plan a lesson on {}.
Write a Python function that has to do with {}.|What do people get wrong about {}?
Summarize what is known about {}.|Write a dialogue between two people about {}.""".replace(
    "\n", "|"
)
TOPICS = """volcanoes,bread,chess,electric cars,sleep,the moon,gardening,databases,jazz,inflation
bees,running,libraries,photography,vaccines,bridges,coffee,elections,recycling,sorting
dogs,rivers,opera,saving money,job interviews,the internet,ancient Rome,fractions,painting
climate,trains,friendship,passwords,football,deserts,cooking,gravity,newspapers,camping
robots,languages,taxes,forests,maps,stress,the heart,films,teamwork,solar power,cats
probability,travel,museums,plastic,swimming,glass,markets,earthquakes,memory,farming
batteries,holidays,web pages,courts""".replace("\n", ",")

HELD_OUT = 16


def built_in_prompts() -> tuple[list[Prompt], list[Prompt]]:
    """The prompts to train on, and the held-out ones, which have topics of their own."""
    tasks, topics = TASKS.split("|"), TOPICS.split(",")
    held_out: list[Prompt] = [
        task.format(topic) for task, topic in zip(tasks, topics[:HELD_OUT], strict=False)
    ]
    training: list[Prompt] = [task.format(topic) for task in tasks for topic in topics[HELD_OUT:]]
    random.Random(0).shuffle(training)
    return training, held_out


def read_prompts(path: Path) -> tuple[list[Prompt], list[Prompt]]:
    """A prompt on each line. In a .jsonl file, a line is an object with `prompt` or `messages`."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as cause:
        raise StartupError(f"cannot read {path} as UTF-8 text: {cause}") from None
    prompts = []
    for number, line in enumerate(map(str.strip, lines), 1):
        try:
            if line:
                prompts.append(_from_json(line) if path.suffix.lower() == ".jsonl" else line)
        except (msgspec.DecodeError, InvalidRequest) as cause:
            raise StartupError(f"{path}, line {number}: {cause}") from None
    prompts = list({str(prompt): prompt for prompt in prompts}.values())
    if len(prompts) < 2:
        raise StartupError(f"{path} needs at least 2 different prompts, since some are held out")
    random.Random(0).shuffle(prompts)
    held_out = min(HELD_OUT, max(1, len(prompts) // 5))
    return prompts[held_out:], prompts[:held_out]


def _from_json(line: str) -> Prompt:
    match msgspec.json.decode(line):
        case {"prompt": str(text)} if text:
            return text
        case {"messages": messages} if messages:
            return check_messages(messages)
    raise InvalidRequest('expected an object with a "prompt" text or "messages"')
