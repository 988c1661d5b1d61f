"""A tool loop with each agent library, whole and streamed. Only the base URL and key are set."""

import asyncio
import json
import os
import sys

import agents
import anthropic
import pydantic
import pydantic_ai
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from openai.types.responses import ResponseStreamEvent

URL, MODEL, QUESTION, RESULT = sys.argv[1:]
os.environ |= {"OPENAI_BASE_URL": f"{URL}/v1", "ANTHROPIC_BASE_URL": URL}
os.environ |= {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}
agents.set_tracing_disabled(True)
ports = []


def tide(port: str) -> str:
    """The next high tide."""
    ports.append(port)
    return RESULT


def validate(kind, event):
    """The packages build their events without checking them."""
    pydantic.TypeAdapter(kind).validate_python(event.model_dump(exclude_unset=True, by_alias=True))


async def with_openai_agents(stream):
    agent = agents.Agent(name="pilot", model=MODEL, tools=[agents.function_tool(tide)])
    if not stream:
        return (await agents.Runner.run(agent, QUESTION)).final_output
    run = agents.Runner.run_streamed(agent, QUESTION)
    raw = [event.data async for event in run.stream_events() if event.type == "raw_response_event"]
    assert len(raw) > 20
    for event in raw:
        validate(ResponseStreamEvent, event)
    return run.final_output


def with_pydantic_ai(provider):
    async def run(stream):
        agent = pydantic_ai.Agent(f"{provider}:{MODEL}", tools=[tide])
        if not stream:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as reply:
            return await reply.get_output()

    return run


async def with_anthropic(stream):
    client = anthropic.Anthropic(_strict_response_validation=True)
    tool, messages = anthropic.beta_tool(tide), [{"role": "user", "content": QUESTION}]
    asked = {"model": MODEL, "max_tokens": 200, "messages": messages}
    count = client.messages.count_tokens(model=MODEL, messages=messages, tools=[tool.to_dict()])
    for event in client.messages.create(**asked, tools=[tool.to_dict()], stream=True):
        validate(anthropic.types.RawMessageStreamEvent, event)
        if event.type == "message_start":
            usage = event.message.usage
            assert usage.input_tokens + usage.cache_read_input_tokens == count.input_tokens
    last = client.beta.messages.tool_runner(**asked, tools=[tool], stream=stream).until_done()
    return last.content[-1].text


def with_langchain(make_model):
    async def run(stream):
        agent, asked = create_agent(make_model(), [tide]), {"messages": [("user", QUESTION)]}
        if not stream:
            return (await agent.ainvoke(asked))["messages"][-1].text
        modes = ["messages", "values"]
        items = [item async for item in agent.astream(asked, stream_mode=modes)]
        assert sum(mode == "messages" for mode, _ in items) > 5
        return [value for mode, value in items if mode == "values"][-1]["messages"][-1].text

    return run


LOOPS = {
    "openai-agents": with_openai_agents,
    "pydantic-ai": with_pydantic_ai("openai"),
    "pydantic-ai, Messages": with_pydantic_ai("anthropic"),
    "anthropic": with_anthropic,
    "langchain": with_langchain(lambda: ChatOpenAI(model=MODEL)),
    "langchain, Responses": with_langchain(lambda: ChatOpenAI(model=MODEL, use_responses_api=True)),
    "langchain, Messages": with_langchain(lambda: ChatAnthropic(model=MODEL)),
}


async def main():
    found = {}
    for name, loop in LOOPS.items():
        for stream in (False, True):
            ports.clear()
            found[f"{name}, streamed" if stream else name] = [await loop(stream), [*ports]]
    print(json.dumps(found))


asyncio.run(main())
