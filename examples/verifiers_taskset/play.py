"""Runs in the environment of verifiers. With a taskset, it prints its rows. With a number too, plays one."""

import asyncio
import json
import os
import sys
from itertools import islice

import verifiers.v1 as vf


async def reward_for(task: vf.Task) -> float:
    config = vf.AgentConfig(
        model="policy",
        # By default, both the model and the runtime would be hosted services.
        client=vf.EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY"),
        runtime=vf.SubprocessConfig(),
        harness={"id": "null"},  # A chat with the taskset's tools. The default would run the model's shell commands.
    )
    trace = await vf.make_agent(config).run(task)
    if not trace.ok:
        sys.exit(f"The rollout failed: {trace.errors}")
    return trace.reward


if __name__ == "__main__":
    name, *number = sys.argv[1:]
    tasks = vf.load_taskset(vf.taskset_config_type(name)(id=name))
    if number:
        print(asyncio.run(reward_for(next(islice(tasks, int(number[0]), None)))))
    else:
        for task in tasks:
            print(json.dumps({"taskset": name, "number": task.data.idx, "prompt": str(task.data.prompt)}))
