"""The scorer with its real processes."""

import os
import signal
import time

import numpy as np
import psutil
import pytest

from checkpoints.journal.score_log import ScoreLog
from gpu.scorers.pool import RunnerLost
from gpu.scorers.scorer import Scorer, ToScore
from grpo.algorithm.rollouts import Episode, Score
from grpo.config.user_code import CodeReader
from grpo.data.problems import TRAIN, Problem
from grpo.errors import BadInput, RewardFailed
from grpo.rewards.arguments import Caller, Reply, ScoringContext
from grpo.rewards.code import RewardCode
from grpo.rewards.functions import Signature
from grpo.rewards.settings import Reward
from tests.support.project import wait_for

ROW = {"question": "?", "answer": "2 + 2\n#### 4", "level": 3}
PROBLEM = Problem("data.jsonl, row 7", "?", "4", ROW)
IMPORTS = "import asyncio, os, pathlib, time\nHERE = pathlib.Path(__file__).parent\n"


@pytest.fixture
def scorer(tmp_path):
    """Its first reward is `mine` in the given code, with the given settings."""
    made = []

    def scorer(code, *others, processes=1, **settings):
        (tmp_path / "math.py").write_text(IMPORTS + code)
        mine = [Reward(name=f"{tmp_path}/math.py:mine", **settings)] if code else []
        made.append(Scorer(RewardCode.read({TRAIN: [*mine, *others]}, CodeReader(tmp_path)), processes))
        return made[-1]

    yield scorer
    for each in made:
        each.close()


def score(scorer, *texts, problem=PROBLEM, log=None):
    replies = [Reply(text, np.array([*text.encode(), 0], np.int32), False) for text in texts]
    return scorer.score([ToScore("group", problem, replies)], ScoringContext(5, 9, 10), ScoreLog(log, "scorer"))


def totals(scorer, *texts, **options):
    return [found.total for found in score(scorer, *texts, **options).scores[0]]


def test_functions_get_what_they_ask_for_and_scores_are_weighted(scorer, tmp_path):
    (tmp_path / "tasks.py").write_text("BONUS = 10")
    code = (
        "import math, tasks\ndef mine(completion, level, step, absent=0): return math.ceil(level) + step + tasks.BONUS"
    )
    others = Reward(name="number", args={"pick": "first"}), Reward(name="regex", metric="or", args={"pattern": "or"})
    expected = Score(38.0, {"mine": 18.0, "number": 1.0, "or": 1.0})
    assert score(scorer(code, *others, weight=2.0), "4 or 5").scores == [[expected]]


def test_trls_signature_gets_a_group_and_the_columns_as_they_are(scorer):
    code = """
def mine(prompts, completions, completion_ids, answer, trainer_state, log_metric, **kwargs):
    assert (prompts, completions, completion_ids) == (["?"] * 2, ["a", "bb"], [[97, 0], [98, 98, 0]])
    assert (answer, kwargs["level"], trainer_state.global_step) == (["2 + 2\\n#### 4"] * 2, [3, 3], 4)
    kwargs["log_extra"]("column", [1, 2])
    log_metric("seen", 2)
    import numpy
    return numpy.array([1, 0.5])
"""
    assert score(scorer(code), "a", "bb").scores[0][1] == Score(0.5, {"mine": 0.5, "mine/seen": 2})


@pytest.mark.parametrize(
    ("annotation", "setting", "conversation", "expected"),
    [
        ("", "auto", False, 0),
        ("", "auto", True, 1),
        (": list[list[dict[str, str]]]", "auto", False, 1),
        (": 'list[str]'", "auto", True, 1),
        (": list[str] | list[list[dict]]", "auto", True, 1),
        ("", "messages", False, 1),
    ],
)
def test_trls_completions_are_text_or_messages(scorer, annotation, setting, conversation, expected):
    code = f"def mine(completions{annotation}): return [completions == [[{{'role': 'assistant', 'content': 'a'}}]]]"
    problem = Problem("", PROBLEM.messages) if conversation else PROBLEM
    assert totals(scorer(code, completions=setting), "a", problem=problem) == [expected]


def test_verls_signatures(scorer):
    row = {"data_source": "sums", "reward_model": {"ground_truth": [4]}, "extra_info": {"k": 2}, "score": 9}
    single = """
def mine(data_source, solution_str, ground_truth, extra_info=None, score=1.0):
    return {"score": score * ground_truth[0] * extra_info["k"], "acc": data_source == "sums", "pred": solution_str}
"""
    assert score(scorer(single), "a", problem=Problem("", "?", None, row)).scores == [
        [Score(8, {"mine": 8, "mine/acc": 1})]
    ]
    batch = "def mine(data_sources, solution_strs, ground_truths, extra_infos):\n"
    batch += "    return [{'score': s == t} for s, t in zip(solution_strs, ground_truths)]"
    assert totals(scorer(batch), "4", "5") == [1, 0]


def test_a_function_that_writes_into_its_arguments_and_logs_twice_gets_what_trl_gives(scorer):
    code = """
def mine(prompts, completions, state, log_metric, **rest):
    for prompt, completion, own in zip(prompts, completions, state):
        prompt.extend(completion)
        own["said"] = completion[0]["content"]
        log_metric("length", len(own["said"]))
    return [len(prompt) == 2 and own["said"] == "yes" for prompt, own in zip(prompts, state)]
"""
    problem = Problem("", PROBLEM.messages, None, {"state": {}})
    scores = score(scorer(code), "yes", "no", "yes", "no", problem=problem).scores[0]
    assert [(found.total, found.parts["mine/length"]) for found in scores] == [(1, 2.5), (0, 2.5)] * 2


def test_a_key_that_only_other_rows_have_is_none(scorer):
    made, problem = (
        scorer("def mine(completion, hint, bonus=2): return bonus * (hint is None)"),
        Problem("", "?", absent=("hint", "bonus")),
    )
    made.callers[TRAIN][0].check(problem)
    assert totals(made, "a", problem=problem) == [2]


def test_verl_gets_every_turn(scorer):
    code = "def mine(solution_str, extra_info): return extra_info['num_turns'] * (solution_str.split() == [*'abc'])"
    turns = [
        {"role": role, "content": text} for role, text in zip(("assistant", "tool", "assistant"), "abc", strict=True)
    ]
    reply = Reply("c", np.ones(3, np.int32), False, Episode(turns, "answered"))
    assert scorer(code).score([ToScore("", PROBLEM, [reply])], ScoringContext(1, 1, 9)).scores[0][0].total == 4


def test_rewards_get_the_parts_of_a_reply_and_what_math_gives_up_on_is_counted(scorer):
    made = scorer(
        "def mine(completion, reasoning, final): return 10 * len(reasoning) + len(final)", Reward(name="math")
    )
    texts = "4", "5</think>4", r"</think>\boxed{9^{9^{9}}}"
    replies = [Reply(text, np.ones(at + 1, np.int32), False, None, True) for at, text in enumerate(texts)]
    scored = made.score([ToScore("", Problem("", "?", "4"), replies)], ScoringContext(1, 1, 9))
    assert [(found.parts["mine"], found.parts["math"]) for found in scored.scores[0]] == [(10, 0), (11, 1), (17, 0)]
    assert "`math`, 1 of 3 answers were too large" in scored.warnings[0]


def test_a_named_answer_column_wins_for_every_signature(scorer):
    problem = Problem("", "?", "4", {"answer": "no", "ground_truth": "no", "messages": []}, answer_column="gold")
    for code, settings in (
        ("def mine(solution_str, ground_truth, answer): return ground_truth == answer == '4'", {}),
        ("def mine(**given): return map('4'.__eq__, given['answer'])", {"completions": "text"}),
        ("def mine(completions, ground_truth): return map('4'.__eq__, ground_truth)", {}),
        ("def mine(completion, ground_truth): return ground_truth == '4'", {}),
        ("def mine(completion, answer, messages): return answer == '4' and len(messages)", {}),
    ):
        assert totals(scorer(code, **settings), "a", problem=problem) == [1]


def test_a_named_answer_column_leaves_the_code_rewards_tests_alone():
    problem = Problem("", "?", "4", {"ground_truth": ["assert f()"]}, answer_column="solution")
    reward = Reward(name="code", args={"column": "ground_truth"})
    caller = Caller(reward, Signature("own", frozenset(), frozenset(), True, False, None))
    given = caller.arguments(problem, [Reply("", np.ones(1, np.int32), False)], ScoringContext(1, 1, 9))
    assert given["ground_truth"] == ["assert f()"]


def test_modules_classes_and_factories(scorer, tmp_path):
    (tmp_path / "team").mkdir()
    (tmp_path / "team" / "judges.py").write_text(
        "class Judge:\n    def __init__(self, bonus): self.bonus = bonus\n"
        "    async def __call__(self, completion): return len(completion) + self.bonus"
    )
    rewards = [Reward(name="team.judges:Judge", args={"bonus": 5})]
    assert totals(scorer("", *rewards), "ab") == [7]
    before = RewardCode.read({TRAIN: rewards}, CodeReader(tmp_path)).fingerprint
    (tmp_path / "team" / "judges.py").write_text("mended = True")
    assert RewardCode.read({TRAIN: rewards}, CodeReader(tmp_path)).fingerprint != before


def test_none_is_no_score_rather_than_zero(scorer):
    code = "def mine(completion, answer, **row): return None if row['level'] else 1"
    assert score(scorer(code), "4").scores == [[Score(None, {"mine": None})]]
    assert totals(scorer(code, Reward(name="exact")), "4") == [1.0]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def mine(completion): return 1 / 0", r"raised ZeroDivisionError(.|\n)*math\.py\", line 3"),
        ("async def mine(completion): return 1 / 0", r"raised ZeroDivisionError(.|\n)*math\.py\", line 3"),
        ("def mine(completion): raise SystemExit(0)", "raised SystemExit"),
        ("def mine(completion): return float('nan')", "returned nan"),
        ("def mine(completion): return '1'", "returned '1'"),
        ("def mine(completion): return [1.0]", r"returned \[1.0\]"),
        ("def mine(completion): return {'acc': 1}", "returned {'acc': 1}"),
        ("def mine(completions): return [1, 2]", r"returned \[1, 2\], which is no list of 1 scores"),
        (
            "def mine(completions): return [completions[0][0]['content']]",
            r"raised TypeError.*\nIt got `completions` as text",
        ),
    ],
)
def test_a_bad_result_names_the_row(scorer, code, message):
    with pytest.raises(RewardFailed, match=f"row 7, the reward `mine` {message}"):
        score(scorer(code), "4")


@pytest.mark.parametrize(
    ("code", "settings", "message"),
    [
        ("def mind(completion): return 1", {}, "no function `mine`. Did you mean `mind`"),
        ("import nonesuch", {}, "line 3 cannot be imported: ModuleNotFoundError"),
        ("def mine(:", {}, "SyntaxError"),
        ("os._exit(3)", {}, "ended its process with exit status 3"),
        ("def mine(text): return 1", {}, "no parameter `completion`"),
        ("def mine(): return 1", {}, "no parameter `completion`"),
        ("def mine(completion, gold): return 1", {}, "row 7: the reward `mine` needs `gold`"),
        ("def mine(completion, gold): return 1", {"args": {"golf": 1}}, "Did you mean `gold`"),
        ("def mine(completion): return 1", {"completions": "text"}, "no parameter `completions`"),
    ],
)
def test_mistakes_show_before_training(scorer, code, settings, message):
    with pytest.raises((BadInput, RunnerLost), match=message):
        scorer(code, **settings).callers[TRAIN][0].check(PROBLEM)


@pytest.mark.parametrize(
    ("reward", "answer", "message"),
    [
        (Reward(name="number"), "four", "'four' is not one number"),
        (Reward(name="math"), None, "needs `answer`"),
        (Reward(name="exact"), ["4"], "needs `answer` as text"),
        (Reward(name="regex"), "4", "give `pattern` in `args`"),
        (Reward(name="regex", args={"pattern": "("}), "4", "refuses its `args`"),
        (Reward(name="json", args={"schema": {"type": "thing"}}), "4", "refuses its `args`"),
        (Reward(name="nonesuch.rewards:mine"), "4", "cannot be imported"),
    ],
)
def test_built_in_rewards_check_their_arguments_and_every_answer(scorer, reward, answer, message):
    with pytest.raises(BadInput, match=message):
        scorer("", reward).callers[TRAIN][0].check(Problem("row 9", "?", answer))


# Each call notes how many are under way, and waits until three have been.
MEETING = """
{define} mine(completion):
    (HERE / f"in-{{completion}}").touch()
    while not (HERE / "met").exists():
        {sleep}(0.01)
        if len(list(HERE.glob("in-*"))) >= 3: (HERE / "met").touch()
    present = len(list(HERE.glob("in-*")))
    {sleep}(0.02)
    (HERE / f"in-{{completion}}").unlink()
    return present
"""
PLAIN, ASYNC = {"define": "def", "sleep": "time.sleep"}, {"define": "async def", "sleep": "await asyncio.sleep"}


@pytest.mark.parametrize(
    ("kind", "settings"), [(PLAIN, {"processes": 3}), (PLAIN, {"concurrency": 3}), (ASYNC, {"concurrency": 3})]
)
def test_calls_run_in_parallel_up_to_the_concurrency(scorer, kind, settings):
    assert max(totals(scorer(MEETING.format(**kind), timeout=20.0, **settings), *"abcdefghij")) == 3


@pytest.mark.parametrize(
    ("define", "stuck"),
    [
        ("def", "os.system(f'echo $$ > {HERE}/child; exec sleep 600')"),
        ("def", "9**9**9"),
        ("def", "os.abort()"),
        ("async def", "await asyncio.sleep(600)"),
        ("async def", "time.sleep(600)"),
    ],
)
def test_an_endless_call_is_killed_and_costs_only_its_own_completion(scorer, tmp_path, define, stuck):
    code = f"{define} mine(completion):\n    if completion == 'stuck': {stuck}\n    return 1"
    made = scorer(code, Reward(name="exact"), timeout=0.5)
    found = score(made, "a", "stuck", "4")
    assert [each.total for each in found.scores[0]] == [1, None, 2]
    assert "1 of 3 completions go without a reward. On data.jsonl, row 7" in found.warnings[0]
    assert totals(made, "a", "b") == [1, 1]
    if "child" in stuck:
        child = int((tmp_path / "child").read_text())
        wait_for(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE, 5)


def test_waiting_for_a_turn_does_not_count_against_the_time_limit(scorer):
    assert totals(scorer("def mine(completion): return time.sleep(0.1) or 1", timeout=1.0), *"a" * 25) == [1] * 25


def test_a_reward_that_always_hangs_stops_the_run(scorer):
    with pytest.raises(RewardFailed, match=r"2 of 4 completions have failed.*`timeout` of 0.1 s"):
        score(scorer("def mine(completion): time.sleep(600)", timeout=0.1), *"abcd")


def test_a_process_killed_or_frozen_from_outside_changes_no_score(scorer):
    made = scorer("def mine(completion): return os.getpid()", timeout=1.0)
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        (pid,) = totals(made, "a")
        os.kill(int(pid), fault)
        assert totals(made, "a")[0] not in (None, pid)


FLAKY = """
async def mine(completion):
    with (HERE / "calls").open("a") as calls: calls.write(completion)
    if (HERE / "calls").read_text().count(completion) <= {"a": 0, "b": 2, "c": 99, "d": 0}[completion]:
        raise ConnectionError("judge is busy")
    return 1
"""


def test_a_judge_has_retries_and_a_tolerated_share(scorer, tmp_path):
    began = time.monotonic()
    assert totals(scorer(FLAKY, retries=2, max_missing=0.25), *"abcd") == [1, 1, None, 1]
    assert ("".join(sorted((tmp_path / "calls").read_text())), time.monotonic() - began > 1.5) == ("abbbcccd", True)
    with pytest.raises(RewardFailed, match="2 of 4 completions have failed, and `max_missing` allows 1"):
        score(scorer(FLAKY, max_missing=0.25), *"accd")
    with pytest.raises(RewardFailed, match="returned 'x'"):
        score(scorer("def mine(completion): return 'x'", max_missing=1.0), "a")


def test_finished_calls_are_not_paid_for_again_unless_their_code_has_changed(scorer, tmp_path):
    log, file = tmp_path, tmp_path / "scores-scorer.jsonl"
    for _ in range(2):
        with pytest.raises(RewardFailed, match="judge is busy"):
            score(scorer(FLAKY), *"abd", log=log)
        file.write_bytes(file.read_bytes() + b'\n["half a li')
    assert totals(scorer(FLAKY), *"abd", log=log) == [1, 1, 1]
    assert "".join(sorted((tmp_path / "calls").read_text())) == "abbbd"
    totals(scorer(FLAKY), *"abd", log=log, problem=Problem("", "?", "another answer"))
    assert len((tmp_path / "calls").read_text()) == 8
    assert totals(scorer(FLAKY.replace("return 1", "return 2")), *"abd", log=log) == [2, 2, 2]


def test_a_right_answer_scores_one_however_the_reward_is_run(scorer):
    code = "from grpo.rewards.built_in import math\nasync def mine(completion, answer): return math(completion, answer)"
    assert totals(scorer(code, Reward(name="math", concurrency=2)), r"\boxed{\frac{8}{2}}") == [2]


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_a_reward_hands_its_own_functions_to_other_processes_as_a_script_does(scorer, tmp_path, method):
    (tmp_path / "gpu.py").write_text("raise SystemExit('the wrong module')")
    (tmp_path / "helper.py").write_text("FACTOR = 2")
    code = f"""
import multiprocessing, pickle, helper
def length(text): return helper.FACTOR * len(text) * (HERE / "helper.py").exists()
def mine(completion):
    (HERE / "math.py").write_text("raise SystemExit('it was edited since')")
    with multiprocessing.get_context("{method}").Pool(1) as pool:
        return pool.apply_async(pickle.loads(pickle.dumps(length)), [completion]).get(30)
"""
    assert totals(scorer(code), "abc") == [6]


@pytest.mark.parametrize("ending", ["raise SystemExit(3)", "return 9", "1 / 0"])
@pytest.mark.parametrize("define", ["def", "async def"])
def test_a_forked_child_of_a_reward_ends_as_in_a_script(scorer, define, ending):
    code = f"""
{define} mine(completion):
    if not (child := os.fork()):
        {ending}
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""
    assert totals(scorer(code), "a", "b") == [{"r": 0, "1": 1}[ending[0]] + 3 * ("3" in ending)] * 2


def test_what_a_reward_starts_ends_with_the_scorer(scorer):
    code = """
import subprocess
HELPER = int(subprocess.check_output(["setsid", "sh", "-c", "sleep 600 >/dev/null & echo $!"]))
def mine(completion): return HELPER
"""
    (helper,) = map(int, totals(made := scorer(code), "a"))
    assert psutil.pid_exists(helper)
    made.close()
    assert not psutil.pid_exists(helper)
