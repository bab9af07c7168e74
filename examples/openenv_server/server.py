"""A small OpenEnv server, in place of one that you have. It runs in OpenEnv's own environment."""

import random

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    message: str


class Hint(Observation):
    text: str


class Digit(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **options) -> Hint:
        self._secret = str(random.Random(seed).randrange(10))
        return Hint(text=f"Say the digit {self._secret}.")

    def step(self, action: Guess, timeout_s=None, **options) -> Hint:
        is_right = self._secret in action.message
        return Hint(text=f"No, say {self._secret}.", reward=1.0 if is_right else -0.25, done=is_right)

    @property
    def state(self) -> State:
        return State()


app = create_fastapi_app(Digit, Guess, Hint, max_concurrent_envs=256)
