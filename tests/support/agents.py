"""Agents for tests. What they see goes to the file in AGENT_LOG."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai

AT_IMPORT = openai.OpenAI()
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}


def note(*seen):
    with Path(os.environ["AGENT_LOG"]).open("a") as file:
        file.write(json.dumps(seen) + "\n")


def user(text):
    return {"role": "user", "content": text}


async def say(client, *messages, **options):
    return (await client.chat.completions.create(model="any", messages=messages, **options)).choices[0].message


async def branching(client, prompt):
    """Goes on, asks twice at once, starts a sub-agent, and then drops the start of its history."""
    first = await say(client, user(prompt), max_tokens=5, temperature=0.2)
    history = user(prompt), first, user("Go on.")
    one, other = await asyncio.gather(*(say(client, *history, max_tokens=6) for _ in range(2)))
    helper = await say(client, {"role": "system", "content": "You help."}, user(one.content), max_tokens=4)
    last = await say(client, history[-1], other, user(helper.content), stop=["e", "t"], max_tokens=9)
    return sum(c.isalpha() for c in first.content + one.content + last.content) / 8


async def with_a_tool(client):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, user("Add.")]
    async with client.chat.completions.stream(
        model="any", messages=messages, tools=[ADD | {"function": ADD["function"] | {"strict": True}}]
    ) as stream:
        called = (await stream.get_final_completion()).choices[0]
    (call,) = called.message.tool_calls
    messages += [called.message, {"role": "tool", "tool_call_id": call.id, "content": "5</s>"}, user("Hurry.")]
    response = await client.chat.completions.create(model="any", messages=messages, tools=[ADD])
    note(called.finish_reason, called.message.content, call.function.arguments, response.choices[0].message.content)


async def editing(client):
    first = await say(client, user("One."))
    await say(client, user("One."), {"role": "assistant", "content": first.content[:-1] + "!"}, user("Two."))
    await say(client, user("One."), first, user("Two."), tools=[ADD])


async def stopping(client):
    for options in ({"stop": "END"}, {"max_completion_tokens": 3}):
        response = await client.chat.completions.create(model="any", messages=[user("Go.")], **options)
        note(response.choices[0].message.content, response.choices[0].finish_reason, response.usage.completion_tokens)


def by_other_means(client):
    script = "import openai; print(openai.OpenAI().chat.completions.create(model='m', messages=[%r]).id)"
    note(AT_IMPORT.chat.completions.create(model="m", messages=[user("A")]).id)
    note(subprocess.check_output([sys.executable, "-c", script % user("B")], text=True).strip())
    note(client.models.list().data[0].id, os.environ["OPENAI_API_KEY"], client.base_url.host)


async def mistaken(client):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    for attempt in (
        say(client, user("x" * 500)),
        say(client, user("A"), n=2),
        say(client, user("A"), tool_choice="required", tools=[ADD]),
        say(client, image),
        say(client, {"role": "tool", "tool_call_id": "none", "content": ""}),
        say(client.with_options(api_key="another"), user("A")),
        client.responses.create(model="any", input="A"),
    ):
        try:
            await attempt
        except openai.APIStatusError as error:
            note(error.status_code, error.param, error.code)
    for body in (b"[" * 100_000, b"\xff", b"[]"):
        headers = {"Authorization": f"Bearer {client.api_key}"}
        try:
            urllib.request.urlopen(urllib.request.Request(f"{client.base_url}chat/completions", body, headers))
        except urllib.error.HTTPError as error:
            note(error.code, *map(json.load(error)["error"].get, ("param", "code")))
    await say(client, user("A"))
    return 1


async def impatient(client):
    hasty = client.with_options(timeout=0.5, max_retries=9)
    note(*(reply.content for reply in await asyncio.gather(say(hasty, user("A")), say(hasty, user("B")))))


async def racing(client):
    """Which of its two requests comes first depends on whether the log is there."""
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # Only the main thread may.

    async def ask(text):
        await asyncio.sleep(0.3 * (Path(os.environ["AGENT_LOG"]).exists() == (text == "A")))
        return (await say(client, user(text))).content

    return (await asyncio.gather(ask("A"), ask("B"))) == ["To A.", "To B."]


class ModelBehaviorError(Exception):
    pass


async def ending(client, how):
    while how != "silently":
        try:
            await say(client, user(f"Again {time.time_ns()}."), n=1 + (how == "wrongly"))
        except openai.BadRequestError:
            if how in ("stubbornly", "wrongly"):
                continue
            if how == "gracefully":
                return 0.5
            raise
        if how in ("by a bug", "by the model"):
            raise KeyError("mine") if how == "by a bug" else ExceptionGroup("in a task", [ModelBehaviorError()])
        if how == "never":
            await asyncio.sleep(600)
        if how == "with text":
            return "high"
    return None


async def walking(client, prompt, salted=False):
    history, letters = [user(prompt)], 0
    for _ in range(4):
        reply = await say(client, *history[-3:], max_tokens=12)
        history += [reply, user(f"On {os.getpid() * salted}.")]
        letters += sum(c.isalpha() for c in reply.content)
        if letters % 4 == 0:
            break
    return letters / 16
