import json

import pytest

from grpo.errors import BadInput, RewardFailed
from grpo.problems import Problem, load_data
from grpo.recipe import Reward
from grpo.rewards.built_in import exact, math, number
from grpo.rewards.code import RewardCode
from grpo.rewards.scoring import Scorer
from grpo.rollouts import Score
from tests.support.needs import gsm8k_folder

PROBLEM = Problem("data.jsonl, row 7", {"prompt": "?", "answer": "4", "level": 3})


@pytest.mark.parametrize(
    ("reward", "completion", "answer", "expected"),
    [
        (exact, " 007\n", "007", 1),
        (exact, "7", "007", 0),
        (number, "3 + 4, so it is $1,000.00.", "1000", 1),
        (number, "1,2,3", "3", 1),
        (number, "It is -5", "5", 0),
        (number, "It is \N{MINUS SIGN}5", "-5", 1),
        (number, "pages 10-12", "12", 1),
        (number, "about .5", "0.5", 1),
        (number, "4 or 5", "4", 0),
        (number, "none", "0", 0),
        (math, r"So \boxed{\frac{1}{2}}", "0.5", 1),
        (math, r"$\boxed{2\sqrt{2}}$", r"\sqrt{8}", 1),
        (math, r"\boxed{2}", r"2\sqrt{2}", 0),
        (math, r"The answer is 3", r"We get $\boxed{3}$.", 1),
        (math, "It costs $5 and $6.\n#### 1,100", "1100", 1),
        (math, "#### 2\nAdd them, and the answer is 9", "9", 1),
        (math, "The answer is 73", "72", 0),
        (math, "", "72", 0),
    ],
)
def test_built_in(reward, completion, answer, expected):
    assert reward(completion, answer) == expected


@pytest.mark.slow
@pytest.mark.parametrize("split", ["train", "test"])
def test_gsm8ks_own_solutions_score_one_and_fail_another_answer(split):
    file = gsm8k_folder() / f"{split}.jsonl"
    solutions = [json.loads(line)["answer"] for line in file.open()]
    answers = [problem.columns["answer"] for problem in load_data(str(file)).problems]
    assert set(map(math, solutions, answers)) == set(map(number, solutions, answers)) == {1.0}
    assert set(map(math, solutions[:300], (answer.replace(",", "") + "1" for answer in answers))) == {0.0}


@pytest.fixture
def scorer(tmp_path):
    def scorer(code, *rewards):
        (tmp_path / "math.py").write_text(code)
        mine = Reward(name=f"{tmp_path}/math.py:mine", weight=2.0)
        return Scorer(RewardCode.read([mine, *rewards]))

    return scorer


def test_functions_get_what_they_ask_for_and_scores_are_weighted(scorer, tmp_path):
    (tmp_path / "beside_it.py").write_text("BONUS = 10")
    code = "import math, beside_it\ndef mine(completion, level, absent=0): return math.ceil(level) + beside_it.BONUS"
    first = Reward(name="number", args={"pick": "first"})
    assert scorer(code, first).score([(PROBLEM, "4 or 5")]) == [Score(27.0, {"mine": 13.0, "number": 1.0})]


def test_none_is_no_score_rather_than_zero(scorer):
    code = "def mine(completion, answer, **row): return None if row['level'] else 1"
    assert scorer(code).score([(PROBLEM, "4")]) == [Score(None, {"mine": None})]
    assert scorer(code, Reward(name="exact")).score([(PROBLEM, "4")])[0].total == 1.0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", r"raised ZeroDivisionError(.|\n)*math\.py\", line 1"),
        ("raise SystemExit(0)", "raised SystemExit"),
        ("return float('nan')", "returned nan"),
        ("return '1'", "returned '1'"),
        ("return [1.0]", r"returned \[1.0\]"),
    ],
)
def test_a_bad_result_names_the_row(scorer, body, message):
    with pytest.raises(RewardFailed, match=f"row 7, the reward `mine` {message}"):
        scorer(f"def mine(completion): {body}").score([(PROBLEM, "4")])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def mind(completion): return 1", "no function `mine`. Did you mean `mind`"),
        ("\nimport nonesuch", "line 2 cannot be imported: ModuleNotFoundError"),
        ("def mine(:", "SyntaxError"),
        ("def mine(text): return 1", "no parameter `completion`"),
        ("def mine(completion, gold): return 1", "row 7: the reward `mine` needs `gold`"),
    ],
)
def test_mistakes_show_before_training(scorer, code, message):
    with pytest.raises(BadInput, match=message):
        scorer(code).check([PROBLEM])


def test_built_in_rewards_check_every_rows_answer():
    for answer, message in (("four", "'four' is not one number"), (None, "needs `answer` as text")):
        with pytest.raises(BadInput, match=f"row 9: .*{message}"):
            Scorer(RewardCode.read([Reward(name="number")])).check([PROBLEM, Problem("row 9", {"answer": answer})])
