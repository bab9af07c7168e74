"""An agent on the OpenAI Agents SDK, which looks a person's age up. Only `solve` is there for training."""

import json
import re
import zlib

from agents import Agent, Runner, function_tool


@function_tool
def age_of(name: str) -> int:
    """Looks up a person's age."""
    return 10 + zlib.crc32(name.encode()) % 90


agent = Agent(name="Registrar", tools=[age_of])


def example(name: str, age: int) -> list[dict]:
    return [
        {"role": "user", "content": f"How old is {name}?"},
        {"type": "function_call", "call_id": name, "name": "age_of", "arguments": json.dumps({"name": name})},
        {"type": "function_call_output", "call_id": name, "output": str(age)},
        {"role": "assistant", "content": f"{name} is {age}."},
    ]


async def solve(client, prompt: list[dict], answer: str) -> float:
    # A model this small has to be shown how it goes.
    result = await Runner.run(agent, [*example("Eve Fox", 41), *example("Ian Moss", 68), prompt[-1]])
    return float(re.findall(r"\d+", result.final_output)[-1:] == [answer])
