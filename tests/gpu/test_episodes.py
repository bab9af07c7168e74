"""Episodes with real tool processes. Replies come from a script, or from a tiny model."""

import json
import multiprocessing
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from benchmarks.in_process import InProcessWorker
from gpu.environments import processes
from gpu.environments.pool import EnvironmentPool
from gpu.generators.protocol import Sample
from gpu.generators.rollout import Rollout
from gpu.generators.waves import Waves
from grpo.algorithm.rollouts import Sampling
from grpo.config.user_code import CodeReader
from grpo.data.problems import TRAIN
from grpo.data.tokenizer import Tokenizer
from grpo.errors import BadInput, EnvironmentFailed
from grpo.turns.code import EnvironmentCode, TurnCode
from grpo.turns.exchange import ToolCall, UseTools
from tests.gpu.generator_checks import check_episodes
from tests.gpu.test_trainer import gradient_of, relative_gap
from tests.support.models import EOS
from tests.support.needs import DEVICES, require_program
from tests.support.parts import assignments, plain_loss, plain_model, plan_for, roll_out, scored
from tests.support.project import wait_for

TOOLS = (
    "tools=["
    + ", ".join(
        f"tests.support.environments:{name}" for name in ["add", "later", "echo", "said", "own_pid", "misbehave"]
    )
    + "]"
)
GAME = "environment=tests.support.environments:Counting"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Scripted(Waves):
    """Episode `i` of each group says the replies of script `i`."""

    def __init__(self, tokenizer, scripts):
        self._tokenizer, self._scripts, self.asked = tokenizer, scripts, []
        self._waves = 0

    def stream(self, sampling, stop_ids):
        super().__init__(None)
        return self

    def advance(self):
        replies, self._waves = {}, self._waves + 1
        for sample_ids, request in self._waiting.items():
            for sample_id in sample_ids:
                turn = sum(earlier == sample_id for earlier, _, _ in self.asked)
                self.asked.append((sample_id, request, self._waves))
                ids = np.append(self._tokenizer.encode_reply(self._scripts[sample_id[1]][turn]), EOS)[: request.limit]
                replies[sample_id] = Sample(ids.astype(np.int32), np.full(len(ids), -1, np.float32))
        self._waiting.clear()
        return replies


@pytest.fixture
def play(tiny, monkeypatch):
    monkeypatch.setattr(processes, "_GRACE_SECONDS", 1.0)

    def play(scripts, *settings, groups=1, tokens=1500):
        recipe = plan_for(tiny(), *settings).recipe
        with closing(EnvironmentPool(TurnCode.read(recipe, CodeReader(Path())), recipe.turns)) as environments:
            play.tokenizer = Tokenizer(tiny(), recipe.data, environments.schemas.get(TRAIN))
            play.generator = Scripted(play.tokenizer, scripts)
            sampling = Sampling(len(scripts), tokens, 1.0)
            play.groups = roll_out(play.generator, play.tokenizer, assignments(groups), sampling, environments)
        return play.groups[0].completions

    return play


@pytest.mark.parametrize("has_environment", [False, True])
def test_another_engine_repeats_no_recorded_call_unless_an_environment_has_to_start_again(
    tiny, tmp_path, monkeypatch, has_environment
):
    monkeypatch.setenv("CALL_LOG", str(tmp_path / "calls"))
    recipe, begun, groups = plan_for(tiny(), TOOLS, *[GAME] * has_environment, "turns.max=3").recipe, {}, []
    for script in ([call("add", a=1), "Lost."], [call("add", a=2)] * 3):
        with closing(EnvironmentPool(TurnCode.read(recipe, CodeReader(Path())), recipe.turns)) as environments:
            tokenizer = Tokenizer(tiny(), recipe.data, environments.schemas.get(TRAIN))
            generator = Scripted(tokenizer, [script])
            rollout = Rollout(generator, tokenizer, Sampling(1, 1500, 1.0), environments)
            rollout.add(assignments(1), begun)
            if begun:
                while rollout.is_busy:
                    groups += rollout.advance()
            while not begun:
                # The first engine dies once the tool's result is in the episode.
                if generator.asked:
                    generator.advance = dict
                rollout.advance()
                begun = {group.id: group for group in rollout.snapshot() if group.episodes[0].answers}
    assert (tmp_path / "calls").read_text().split() == (["1", "2", "2"] if has_environment else ["1", "2"])
    assert seen(groups[0].completions[0]) == (["3", "3"] if has_environment else ["2", "3"])


def seen(completion):
    return [message["content"] for message in completion.episode.messages if message["role"] != "assistant"]


def test_each_episode_has_its_own_session_with_an_mcp_server_and_leaves_no_process(play):
    script = [call("count", by=2), call("count", by=3) + call("count", by="many"), "Done."]
    one, other = play([script, script[1:]], "tools=[tests.support.mcp_server:client]")
    assert seen(one)[:2] == ["2", "5"] and seen(other)[0] == "3" and seen(one)[2].startswith("Error: ")
    assert one.episode.errors == 1 and "running total" in play.tokenizer.decode(play.groups[0].prompt_ids)
    commands = [p.info["cmdline"] for p in psutil.process_iter(["cmdline"], ad_value=[])]  # A zombie has none.
    assert not [command for command in commands if "mcp_server.py" in "".join(command[1:2])]
    with pytest.raises(BadInput, match="The MCP server `absent` cannot be reached"):
        play([script], "tools=[tests.support.mcp_server:absent]")


def test_the_python_tool_runs_in_the_sandbox(play):
    require_program("bwrap")
    programs = "print(1)\n6 * 7", "x = 1", "x", f"open({__file__!r})"
    (one,) = play([[*(call("python", code=program) for program in programs), "Done."]], "tools=[python]")
    assert seen(one)[:2] == ["1\n42", "The program has printed nothing."]
    assert "NameError" in seen(one)[2] and "FileNotFoundError" in seen(one)[3]


def test_ids_are_only_appended_and_only_the_models_own_are_trained_on(play):
    script = [call("add", a=2, b="3") + call("later", seconds=0), call("add", a=1), "It is 5."]
    used, direct = play([script, ["5"]], TOOLS)
    assert (seen(used), used.text, seen(direct)) == (["5", '{"slept": 0.0}', "2"], "It is 5.", [])
    assert (used.episode.ending, used.episode.turns, used.episode.calls, used.episode.errors) == ("answered", 3, 3, 0)
    own = np.concatenate([np.append(play.tokenizer.encode_reply(reply), EOS) for reply in script])
    assert used.ids[used.loss_mask].tolist() == own.tolist()
    assert (used.logprobs == 0).tolist() == (~used.loss_mask).tolist()
    whole, requests = (
        [*play.groups[0].prompt_ids, *used.ids],
        [r for sample_id, r, _ in play.generator.asked if sample_id == (0, 0)],
    )
    assert all(request.prompt_ids.tolist() == whole[: len(request.prompt_ids)] for request in requests)
    assert len({request.seed for request in requests}) == 3


@pytest.mark.parametrize(
    ("reply", "observation"),
    [
        ("<tool_call>add 1 2</tool_call>", "cannot be read, as it is no valid JSON"),
        (call("sub"), "there is no tool `sub`. There are: add, echo"),
        (call("add", a="one", c=1), "a: Input should be a valid integer"),
        (call("add") * 17, "16 calls at most"),
        (call("misbehave", how="raise"), "KeyError: 'no such thing'"),
        (call("misbehave", how="exit"), "SystemExit: 3"),
        (call("misbehave", how="crash"), "ended its process with SIGBUS"),
        (call("misbehave", how="hang"), "did not return within 1 s"),
        (call("later", seconds=600), "did not return within 1 s"),
    ],
    ids=range(9),
)
def test_a_fault_goes_back_to_the_model_and_the_next_call_works(play, reply, observation):
    (completion,) = play([[reply, call("later", seconds=0), "Done."]], TOOLS, "turns.timeout=1")
    assert observation in seen(completion)[0]
    assert (seen(completion)[1], completion.episode.errors) == ('{"slept": 0.0}', 1)


def test_a_tool_that_ignores_its_limit_is_killed_with_what_it_started(play, tmp_path):
    (completion,) = play(
        [[call("misbehave", how="ignore", pid_file=str(tmp_path / "pid")), "So."]], TOOLS, "turns.timeout=1"
    )
    assert seen(completion) == ["Error: the tool did not return within 1 s."]
    wait_for(lambda: has_ended(int((tmp_path / "pid").read_text())), 10)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _wait_on_a_stubborn_tool(code, pid_file):
    episodes = processes.EpisodeProcesses(code, 600)
    episodes.ask((0, 0), UseTools([ToolCall("misbehave", {"how": "ignore", "pid_file": pid_file})]), 0)
    episodes.answers(600, at_least_one=True)


def test_a_killed_worker_takes_its_episodes_along_with_what_they_started(tiny, tmp_path):
    code, pid_file = TurnCode.read(plan_for(tiny(), TOOLS).recipe, CodeReader(Path())), tmp_path / "pid"
    worker = multiprocessing.get_context("spawn").Process(target=_wait_on_a_stubborn_tool, args=(code, str(pid_file)))
    worker.start()
    try:
        wait_for(lambda: pid_file.exists() and pid_file.read_text(), 120)
        below = [process.pid for process in psutil.Process(worker.pid).children(recursive=True)]
    finally:
        worker.kill()
        worker.join()
    assert int(pid_file.read_text()) in below
    wait_for(lambda: all(map(has_ended, below)), 10)


def test_an_episode_that_is_killed_once_is_played_again_and_ends_the_same(play, tmp_path):
    killed = call("misbehave", how="kill once", pid_file=str(tmp_path / "killed"))
    (completion,) = play([[call("echo", text="kept"), killed, call("said"), "So."]], TOOLS)
    assert (seen(completion), completion.episode.failure) == (["kept", "survived", '["kept"]'], None)


@pytest.mark.parametrize(
    ("first", "how", "failure"),
    [("said", "kill", "killed twice by SIGKILL"), ("own_pid", "kill once", "other answers")],
)
def test_one_that_is_killed_every_time_or_cannot_be_repeated_fails_alone(play, tmp_path, first, how, failure):
    killed = call("misbehave", how=how, pid_file=str(tmp_path / "killed"))
    lost, other = play([[call(first), killed], [call("add", a=1), "So."]], TOOLS)
    assert (failure in lost.episode.failure, other.episode.failure, seen(other)) == (True, None, ["2"])


STARTS_PROCESSES = """
import os, subprocess

def helper(*prefix):
    return int(subprocess.check_output([*prefix, "sh", "-c", "sleep 600 >/dev/null & echo $!"]))

AT_IMPORT = helper("setsid")

def start(crash: bool) -> list:
    pids = [AT_IMPORT, helper(), helper("setsid"), subprocess.Popen(["true"]).pid]
    open(os.path.dirname(__file__) + "/pids", "a").write(" ".join(map(str, pids)) + "\\n")
    return os.abort() if crash else pids
"""


def test_no_process_outlives_its_episode_or_the_pool_not_even_as_a_zombie(tmp_path):
    (tmp_path / "tools.py").write_text(STARTS_PROCESSES)
    tool = CodeReader(tmp_path).read("tool", "start", f"{tmp_path}/tools.py:start", {})
    with closing(processes.EpisodeProcesses(TurnCode({TRAIN: EnvironmentCode((tool,))}), 60)) as episodes:
        for crash in (False, True):
            episodes.ask((0, 0), UseTools([ToolCall("start", {"crash": crash})]), 0)
            episodes.answers(60, at_least_one=True)
            episodes.end((0, 0))
            at_import, *own = map(int, (tmp_path / "pids").read_text().splitlines()[crash].split())
            assert [*map(psutil.pid_exists, [at_import, *own])] == [True, False, False, False]
    assert not psutil.pid_exists(at_import)


def test_a_slow_tool_holds_up_only_its_own_episode(play):
    slow, quick = play([[call("later", seconds=4), "Late."], [call("add", a=1)] * 5 + ["Early."]], TOOLS)
    assert (slow.episode.turns, quick.episode.turns) == (2, 6)
    assert [sample_id[1] for sample_id, _, _ in play.generator.asked] == [0, 1, 1, 1, 1, 1, 1, 0]


def test_quick_tools_do_not_decide_who_shares_a_wave(play):
    play([[call("later", seconds=seconds), "So."] for seconds in (0, 0.1, 0.2)], TOOLS)
    assert [wave for _, _, wave in play.generator.asked] == [1, 1, 1, 2, 2, 2]


def test_nor_do_they_when_groups_wait_for_a_seat(play, tmp_path):
    (tmp_path / "game.py").write_text(
        "import os, time\nclass Game:\n    def reset(self): time.sleep(os.urandom(1)[0] / 9000)\n    close = reset\n"
        "    def step(self, action): return self.reset(), 0, action == 'stop'"
    )
    waves = set()
    for _ in range(3):
        play(
            [["stop"], ["go", "stop"], ["go", "go", "stop"]],
            f"environment={tmp_path}/game.py:Game",
            "turns.concurrency=8",
            groups=8,
        )
        waves.add(tuple((sample_id, wave) for sample_id, _, wave in play.generator.asked))
    assert len(waves) == 1


def test_a_result_that_is_no_text_stops_the_run(play):
    with pytest.raises(EnvironmentFailed, match=r"On row 0, the tool `misbehave` returned <generator.*must be text"):
        play([[call("misbehave", how="lazy")]], TOOLS)


def test_episodes_share_no_state(play):
    completions = play([[call("echo", text=text), call("said"), "So."] for text in "ab"], TOOLS)
    assert [seen(completion)[1] for completion in completions] == ['["a"]', '["b"]']


def test_turns_tokens_and_observations_have_limits(play):
    scripts = [
        [call("add", a=1)] * 9,
        [call("echo", text="ab", times=10**6)] * 9,
        ["x" * 999],
        [call("misbehave", how="surrogate"), "."],
    ]
    limits = "turns={max: 3, max_observation_tokens: 100}"
    many, long, rambling, odd = play(scripts, TOOLS, limits, tokens=400)
    assert (many.episode.ending, many.episode.turns, many.episode.calls, many.truncated) == ("turns", 3, 2, False)
    assert (long.episode.ending, long.truncated, len(seen(long)[0])) == ("tokens", True, 99)
    assert (rambling.episode.ending, len(rambling.ids), seen(odd)) == ("tokens", 400, ["half ?"])
    assert all(len(c.ids) <= 400 and c.loss_mask[-1] for c in (many, long, rambling))


def test_a_group_starts_alike_and_an_environment_gives_observations_and_rewards(play, tmp_path):
    settings = (GAME, f"environment.args.closed={tmp_path}", "turns={max: 3, max_reply_tokens: 8, concurrency: 2}")
    scripts = [["ab", "cd1"], ["a" * 30] * 3]
    done, cut = play(scripts, *settings, groups=3)
    assert (done.episode.ending, done.episode.reward, len(seen(done))) == ("done", 4 / 8, 1)
    assert (cut.episode.ending, cut.episode.reward, cut.loss_mask.sum()) == ("turns", 3.0, 24)
    assert seen(done)[0] != seen(cut)[0]
    assert [sample_id[0] for sample_id, _, _ in play.generator.asked] == [0] * 5 + [1] * 5 + [2] * 5
    prompts = [group.prompt for group in play.groups]
    assert len({prompt.partition("\n\nStart at ")[2] for prompt in prompts}) == 3
    assert len(list(tmp_path.iterdir())) == 6
    assert seen(play(scripts, *settings)[1]) == seen(cut)


def test_a_lost_episode_says_why(play):
    completions = play([["hang"], ["crash"], ["1"]], GAME, "turns.timeout=1")
    losses = [
        "the environment's `step` did not return within 1 s",
        "the environment's `step` ended its process with SIGBUS",
        None,
    ]
    assert [c.episode.failure for c in completions] == losses


@pytest.mark.parametrize(
    ("reset", "step", "fault", "message"),
    [
        (
            "return 'a'",
            "return {}[action]",
            EnvironmentFailed,
            r"(?s)On row 0, .*`step` raised KeyError.*line 5.*Action: 'go'",
        ),
        ("return 'a'", "return 'b', 1", EnvironmentFailed, r"must return \(observation, reward, done\)"),
        ("return 'a'", "return 'b', float('nan'), True", EnvironmentFailed, "no finite number"),
        ("return 'a'", "return 1.0, 'b', True", EnvironmentFailed, "no finite number"),
        ("import os; return str(os.getpid())", "pass", EnvironmentFailed, "must start alike"),
        ("return {'screen': b'PNG'}", "pass", EnvironmentFailed, "`reset` returned b'PNG'.*must be text"),
        ("return 'a", "pass", BadInput, "cannot be imported: SyntaxError"),
    ],
    ids=range(7),
)
def test_a_faulty_environment_stops_the_run_and_is_named(play, tmp_path, reset, step, fault, message):
    (tmp_path / "game.py").write_text(f"class Game:\n def reset(self):\n  {reset}\n def step(self, action):\n  {step}")
    with pytest.raises(fault, match=message):
        play([["go"], ["go"]], f"environment={tmp_path}/game.py:Game")


def test_gymnasiums_forms_and_async_methods_work(play, tmp_path):
    code = """class Game:
        async def reset(self, *, seed=None, options=None): return [seed is not None], {}
        async def step(self, action): return {"at": 1}, 2, False, action == "stop", {}"""
    (tmp_path / "game.py").write_text(code)
    (completion,) = play([["go", "stop"]], f"environment={tmp_path}/game.py:Game")
    assert (play.groups[0].prompt[-6:], seen(completion), completion.episode.reward) == ("[true]", ['{"at": 1}'], 4)


@pytest.mark.parametrize("device", DEVICES)
def test_the_torch_generator_plays_what_the_trainer_reads(tiny, device):
    check_episodes(tiny("calling"), device)


@pytest.mark.parametrize("aggregation", ["sequence", "token"])
def test_the_gradient_of_episodes_equals_the_plain_one(tiny, aggregation):
    folder = tiny("calling")
    plan = plan_for(folder, "tools=tests.support.environments:add", f"algorithm.aggregation={aggregation}")
    worker, model = InProcessWorker(folder, plan), plain_model(folder)
    worker.start_trainer(None, 0)
    worker.start_generator(code=TurnCode.read(plan.recipe, CodeReader(Path())))
    with closing(worker._engine.environments):
        groups = scored(worker.generate_groups(0, assignments(), Sampling(6, 200, 1.0)))
    assert sum(not c.loss_mask.all() for group in groups for c in group.completions) > 3
    plain_loss(model, groups, by_token=aggregation == "token").backward()
    assert relative_gap(gradient_of(worker._trainer, groups), model) < 1e-4
