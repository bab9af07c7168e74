"""Agents in real processes, with the real OpenAI client. Replies come from a script, or from a tiny model."""

import json
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from gpu.environments.pool import EnvironmentPool
from gpu.environments.processes import EpisodeProcesses
from gpu.generators.protocol import Sample
from gpu.generators.torch_generator import TorchGenerator
from gpu.processes.supervisor import kill_tree
from gpu.trainers.fsdp import FsdpTrainer
from grpo.algorithm.packing import tree_of
from grpo.algorithm.rollouts import Sampling
from grpo.config.user_code import CodeReader
from grpo.data.tokenizer import Tokenizer
from grpo.errors import EnvironmentFailed
from grpo.turns.code import TurnCode
from grpo.turns.exchange import Respond
from tests.gpu.test_episodes import Scripted, call
from tests.gpu.test_trainer import gradient_of, relative_gap
from tests.support.parts import assignments, plain_loss, plain_model, plan_for, roll_out, sampled_logprobs, scored

pytestmark = pytest.mark.slow


@pytest.fixture
def play(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_LOG", str(log := tmp_path / "log"))
    monkeypatch.setenv("OPENAI_API_KEY", "the-users-own")
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:0")

    def play(agent, *scripts, settings=(), generator=None, tokens=900, **options):
        recipe = plan_for(
            tiny(), f"agent.name=tests.support.{agent if ':' in agent else f'agents:{agent}'}", *settings
        ).recipe
        with closing(EnvironmentPool(TurnCode.read(recipe, CodeReader(Path())), recipe.turns)) as environments:
            play.tokenizer = Tokenizer(tiny(), recipe.data)
            play.generator = generator or Scripted(play.tokenizer, scripts)
            sampling = Sampling(len(scripts) or 4, tokens, 1.0)
            (group,) = roll_out(play.generator, play.tokenizer, assignments(1), sampling, environments, **options)
        play.seen = [*map(json.loads, log.read_text().splitlines())] if log.exists() else []
        return group

    return play


def test_a_request_with_a_tools_result_continues_the_ids_that_were_sampled(play):
    group = play("with_a_tool", ["<think>Hm.</think> I add. " + call("add", a=2), "It is 5."])
    assert play.seen == [["tool_calls", "I add.", '{"a": 2}', "It is 5."]]
    (one,), (first, second) = group.completions, (request.prompt_ids for _, request, _ in play.generator.asked)
    assert one.parents is None and (first == group.prompt_ids).all()
    assert (second == np.r_[first, one.ids][: len(second)]).all()
    assert "<think>Hm.</think>" in play.tokenizer.decode(second, with_special=True)
    assert "5<\N{ZERO WIDTH SPACE}" in play.tokenizer.decode(second), "a tool cannot end a turn"
    assert (one.episode.reward, one.episode.ending, one.episode.calls, one.episode.turns) == (None, "done", 1, 2)


def test_the_agents_sdk_continues_after_a_tool_and_branches_at_a_handoff(play):
    group = play("sdk_agent:solve", ["So. " + call("add", a=2), call("transfer_to_second"), "It is 3."], tokens=2000)
    first, second, third = (request.prompt_ids for _, request, _ in play.generator.asked)
    (one,) = group.completions
    assert (second == np.r_[first, one.ids][: len(second)]).all() and one.parents is not None
    assert "transfer_to_second" in play.tokenizer.decode(third) and one.episode.reward == 1


def test_a_changed_history_is_no_continuation(play):
    group = play("editing", ["<think>A.</think>First.", "Second.", "Third."])
    contexts = [play.tokenizer.decode(request.prompt_ids) for _, request, _ in play.generator.asked]
    assert ["<think>" in text for text in contexts] == [False] * 3 and "First!" in contexts[1]
    (one,) = group.completions
    assert play.tokenizer.decode(one.ids[one.loss_mask]).replace(" ", "") == "<think>A.</think>First.Second.Third."


def test_branches_are_trained_once_in_their_own_context_and_cost_only_what_they_add(play, tiny):
    model = plain_model(tiny())
    group = play("branching", generator=TorchGenerator(plain_model(tiny()), tiny(), 64))
    assert all(one.parents is not None and one.episode.turns == 5 for one in group.completions)
    trainer = FsdpTrainer(tiny(), plan_for(tiny()))
    found = trainer.logprobs([group])
    for one in group.completions:
        np.testing.assert_allclose(one.logprobs[one.loss_mask], sampled_logprobs(model, group, one).detach(), atol=1e-4)
        np.testing.assert_allclose(one.logprobs[one.loss_mask], found[one][one.loss_mask], atol=1e-4)
        followers = [*zip(one.parents[~one.loss_mask], one.ids[~one.loss_mask], strict=True)]
        assert len(set(followers)) == len(followers) and (-1, group.prompt_ids[0]) not in followers
    plain_loss(model, groups := scored([group])).backward()
    for budget in (tree_of(group).tokens, 50):
        trainer.discard()
        trainer.microbatch_tokens = budget
        assert relative_gap(gradient_of(trainer, groups), model) < 1e-4


class Endless(Scripted):
    """Writes one text, as far as it is asked to."""

    def advance(self):
        ((sample_ids, request),) = self._waiting.items()
        self._waiting.clear()
        self.asked.append(request)
        done = self._tokenizer.decode(request.prompt_ids).count("x")
        ids = self._tokenizer.encode_reply(("x" * 150 + "END" + "y" * 900)[done:])[: request.limit]
        return {sample_ids[0]: Sample(ids, np.full(len(ids), -1, np.float32))}


def test_a_reply_ends_at_a_stop_string_without_being_sampled_to_its_limit(play, tiny):
    generator = Endless(Tokenizer(tiny(), plan_for(tiny()).recipe.data), ())
    (one,) = play("stopping", (), generator=generator).completions
    assert play.seen == [["x" * 150, "stop", 153], ["xxx", "length", 3]]
    assert [request.limit for request in generator.asked] == [64, 64, 128, 3] and one.loss_mask.sum() == 156


def test_a_client_from_import_time_and_a_subprocess_reach_the_episodes_own_endpoint(play):
    play("by_other_means", ["A", "B"], ["C", "D"])
    assert sorted(line for line in play.seen if len(line) == 1) == [["chatcmpl-1"]] * 2 + [["chatcmpl-2"]] * 2
    models, keys, hosts = zip(*(line for line in play.seen if len(line) == 3), strict=True)
    assert (set(models), len({*keys} - {"the-users-own"}), set(hosts)) == ({"policy"}, 2, {"127.0.0.1"})


def test_errors_have_openais_form_and_the_episode_goes_on(play):
    (one,) = play("mistaken", ["Fine."], longest_request=400).completions
    assert play.seen == [
        [400, "messages", "context_length_exceeded"],
        [400, "n", "unsupported_value"],
        [400, "tool_choice", "unsupported_value"],
        *[[400, "messages", None]] * 2,
        [401, None, "invalid_api_key"],
        [404, None, None],
        *[[400, None, None]] * 3,
    ]
    assert (one.episode.reward, one.episode.ending, one.text) == (1, "done", "Fine.")


def test_a_client_that_retries_gets_the_reply_that_it_missed(play, monkeypatch):
    advance = Scripted.advance
    monkeypatch.setattr(Scripted, "advance", lambda own: time.sleep(1) or advance(own))
    assert play("impatient", ["1", "2", "3"]).completions[0].episode.turns == 2 and play.seen == [["1", "2"]]


def test_a_replay_answers_parallel_requests_whatever_their_order_is_now(play, monkeypatch, tmp_path):
    ask = EpisodeProcesses.ask

    def killed_before_the_second_response(processes, sample_id, question, *rest):
        if isinstance(question, Respond) and "To B." in question.response:
            (tmp_path / "log").touch()
            kill_tree(processes._lines[sample_id][0])
        ask(processes, sample_id, question, *rest)

    monkeypatch.setattr(EpisodeProcesses, "ask", killed_before_the_second_response)
    episode = play("racing", ["To A.", "To B."]).completions[0].episode
    assert (episode.ending, episode.reward) == ("done", 1) and (tmp_path / "log").exists()


@pytest.mark.parametrize(
    ("how", "options", "expected"),
    [
        ("gracefully", {}, ("turns", 0.5, 2)),
        ("by the error", {"tokens": 5}, ("tokens", 0, 1)),
        ("stubbornly", {"longest_request": 4}, ("tokens", 0, 0)),
        ("by the model", {}, ("done", 0, 1)),
        ("never", {}, ("lost", 0, 1)),
        ("by a bug", {}, r"(?s)On row 0, the agent raised KeyError: 'mine'\n.*agents.py"),
        ("with text", {}, "returned 'high', which is neither"),
        ("silently", {}, "without a request to the model"),
    ],
)
def test_how_an_episode_ends(play, how, options, expected):
    settings = f"agent.args.how={how}", f"turns={{max: 2, timeout: {2 if how == 'never' else 30}}}"
    if isinstance(expected, str):
        with pytest.raises(EnvironmentFailed, match=expected):
            play("ending", ["Yes."] * 2, settings=settings)
    else:
        episode = play("ending", ["Yes."] * 2, settings=settings, **options).completions[0].episode
        assert (episode.ending, episode.reward, episode.turns) == expected
