"""Fetches the models of `reward_model` once, so that every reward process reads the same weights for the whole run."""

from collections.abc import Mapping
from dataclasses import replace

from checkpoints.base_model import fetch_model
from grpo.errors import BadInput
from grpo.rewards.code import RewardCode


def with_fetched_models(code: RewardCode, pinned: Mapping[str, str]) -> tuple[RewardCode, dict[str, str]]:
    """Also returns the commit of each model on the Hub, which a resumed run passes as `pinned`."""
    definitions, commits = [], dict(pinned)
    for reward, definition in zip(code.rewards, code.definitions, strict=True):
        if reward.name == "reward_model" and isinstance(name := definition.arguments.get("model"), str):
            try:
                model = fetch_model(name, definition.arguments.get("revision") or pinned.get(name))
            except BadInput as error:
                raise BadInput(f"The reward `{reward.label}`: {str(error).removeprefix('`model.name`: ')}") from None
            commits |= {name: model.commit} if model.commit else {}
            arguments = definition.arguments | {"model": str(model.folder)}
            definition = replace(definition, arguments=arguments, code=model.fingerprint.encode())
        definitions.append(definition)
    return replace(code, definitions=definitions), commits
