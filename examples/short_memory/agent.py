"""An agent on the plain OpenAI client, which keeps only its latest exchange. It has to name the open door."""

import random
import re

from openai import AsyncOpenAI

COLOURS = ("red", "blue", "green", "black", "white", "yellow")
ROOMS = 3


async def solve(client: AsyncOpenAI, seed: int) -> float:
    rooms, messages, right = random.Random(seed), [], 0
    for _ in range(ROOMS):
        doors = rooms.sample(COLOURS, 3)
        way = rooms.choice(doors)
        signs = " ".join(f"The {door} door is {'open' if door == way else 'locked'}." for door in doors)
        messages = [*messages[-2:], {"role": "user", "content": f"{signs} Which door is open?"}]
        response = await client.chat.completions.create(model="policy", messages=messages, max_tokens=4)
        reply = response.choices[0].message.content
        messages.append({"role": "assistant", "content": reply})
        right += re.findall("|".join(COLOURS), reply.lower())[:1] == [way]
    return right / ROOMS
