"""An agent on the OpenAI Agents SDK that calls a tool, and then hands over to one without tools."""

from agents import Agent, RunConfig, Runner, function_tool

CONFIG = RunConfig()


@function_tool
def add(a: int) -> int:
    return a + 1


async def solve(client, prompt):
    agent = Agent(name="first", tools=[add], handoffs=[Agent(name="second", instructions="You close.")])
    return float((await Runner.run(agent, prompt, run_config=CONFIG)).final_output == "It is 3.")
