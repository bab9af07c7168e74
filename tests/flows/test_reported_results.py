"""What a run says of its evaluations is true."""

import re
import shutil

import pytest

from checkpoints.publishing.receipt import read_receipt
from checkpoints.run_folder import RunFolder
from grpo.errors import BadInput
from tests.flows.test_resume import interrupt

pytestmark = pytest.mark.slow

BEST = "checkpoint={every: 1, keep: 1}", "evaluate.every=1", "publish.checkpoint=best"


def evaluation_reward(by_step):
    """`by_step` has the score of each evaluation, from step 1 on."""
    return (
        "def letters(completions, n, trainer_state, **rest):\n"
        f"    score = {by_step}[trainer_state.global_step]\n"
        "    return [score if n[0] >= 100 else len(str(completion)) for completion in completions]\n"
    )


def outputs(project, grpoflow, output="run"):
    folder = RunFolder(project.path / output)
    texts = [grpoflow("status", str(folder.path)), grpoflow("status", str(folder.path), str(folder.path))]
    return [*texts, folder.report.read_text(), (folder.model / "README.md").read_text()]


@pytest.mark.parametrize("change", ["resume", "branch"])
def test_evaluations_under_another_reward_are_not_compared(project, inline, grpoflow, change):
    project.write_reward(evaluation_reward("[9, 9, 9, 9, 9, 9]"))
    interrupt(project, inline, "train", 3, *BEST, "steps=5")
    project.write_reward(evaluation_reward("[1, 1, 1, 2, 1, 1]"))
    output, origin = ("run", []) if change == "resume" else ("b", [f"branch_from={project.folder.checkpoints.path(2)}"])
    evaluations = project.flow(*BEST, "steps=5", *origin, output=output).evaluations
    folder, best = RunFolder(project.path / output), max((3, 4, 5), key=evaluations.get)
    assert (best < 5, read_receipt(folder.model).step, folder.checkpoints.steps()) == (True, best, [2, best, 5])
    status, comparison, report, card = outputs(project, grpoflow, output)
    assert "9.000" not in status + comparison
    assert "The rewards or the evaluation changed after step 2</title>" in report
    assert card.index("| 2 | 9 |") < card.index("cannot be compared") < card.index(f"| {best} | 2 |")


def test_the_scored_share_is_shown_and_failing_makes_no_model_best(project, inline, grpoflow):
    project.write_rows("eval.jsonl", [{"prompt": f"And {n}?", "n": n} for n in range(100, 110)])
    project.write_reward(
        "import pathlib\ndef letters(completion, n):\n"
        f"    if n < 100: return len(completion)\n    if pathlib.Path('{project.folder.rollouts.path(2)}').exists():\n"
        "        return 1 if n == 100 else None\n    return n % 2"
    )
    assert "held-out reward 1.000 (10% scored)" in grpoflow("run", str(project.recipe), *BEST, "steps=2")
    assert read_receipt(project.folder.model).step == 1
    grpoflow("publish", str(project.folder.path), "--to", str(project.folder.model), "--checkpoint", "last")
    *shown, card = outputs(project, grpoflow)
    assert all("1.000 (10% scored)" in text for text in shown)
    assert "| 2 | 1 | 10% |" in card


def test_evaluation_prompts_are_left_out_of_training(project, inline, grpoflow):
    project.write_rows("eval.jsonl", [{"prompt": f"SAY something about {n}. "} for n in (1, 3, 100)])
    project.flow("steps=2")
    trained = {group.prompt for step in (1, 2) for group in project.folder.rollouts.read(step).groups}
    assert trained == {f"Say something about {n}." for n in (0, 2, 4)}
    assert "2 training row(s) are left out" in project.events("warning")[0]["message"]
    assert all("held" in text.lower() for text in outputs(project, grpoflow))
    with pytest.raises(BadInput, match=r"another `data\.exclude_eval`"):
        project.flow("data.exclude_eval=false")


def test_an_evaluation_on_the_training_set_is_never_called_held_out(project, inline, grpoflow):
    arguments = str(project.recipe), f"data.eval={project.path / 'train.jsonl'}", "evaluate.prompts=2", "steps=1"
    texts = [grpoflow("check", *arguments), grpoflow("run", *arguments), *outputs(project, grpoflow)]
    assert "training-set reward" in texts[1]
    assert not [text for text in texts if "held" in text.lower().replace(str(project.path), "")]


def test_a_mended_module_of_a_reward_scores_again_and_a_run_keeps_the_one_that_it_opened_with(project, inline):
    helper = project.path / "helper.py"
    project.write_reward("def letters(completion):\n    import helper\n    return helper.SIGN * (1 + len(completion))")
    helper.write_text("SIGN = +1")
    inline.before("score", lambda _: helper.write_text("SIGN = -1"))
    interrupt(project, inline, "train", 3)
    project.flow()
    assert [line["reward/mean"] > 0 for line in project.learning()[1:]] == [True, True, False, False]


def test_reasoning_that_the_prompt_opens_reaches_the_reward_through_the_journal(project, inline, tiny):
    template = shutil.copytree(tiny(), project.path / "thinker") / "chat_template.jinja"
    template.write_text(template.read_text() + "<think>\n")
    project.write_reward(
        "def letters(completion, reasoning, final): return (reasoning, final) == (completion.strip(), '')"
    )
    settings = f"model.name={template.parent}", "steps=1", "data.eval=null"
    interrupt(project, inline, "score", 1, *settings)
    project.flow(*settings)
    assert project.learning()[0]["reward/mean"] == 1


def test_check_shows_the_rows_on_which_a_built_in_reward_cannot_tell_right_from_wrong(project, grpoflow):
    answers = ["1", "2", "2.0", "3 } 4"]
    project.write_rows("train.jsonl", [{"prompt": f"Row {at}?", "answer": answer} for at, answer in enumerate(answers)])
    shown = grpoflow("check", str(project.recipe), "rewards=[math, exact]", "data.eval=null")
    assert re.search(r"`math` gives 1 reference\(s\) no score: \S+, row 4 ", shown)
    assert re.search(r"`math` takes another row's reference for right in 1: \S+, row 2 \('2' and '2.0'\)", shown)
    assert "Of 4 rows, the reward `exact` scores each reference, and not the next row's." in shown


OWN_REWARDS = """
import re

def compute_score(solution_str, ground_truth):
    return float(re.findall(r"#### (\\d+)", solution_str)[-1:] == [ground_truth])

def contains(completions, answer, **_):
    return [float(reference in completion) for completion, reference in zip(completions, answer)]

def uneven(completion, answer):
    return (completion == answer) / len(answer.strip('-'))

def never(completion, answer):
    return 0.0

def fragile(completion, answer):
    return 1 / (int(answer) - 7) * (completion == answer)

async def judge(completion, answer):
    return 1.0
"""


def test_check_proves_own_rewards_in_the_form_that_they_ask_for_and_spares_judges(project, grpoflow):
    answers = ["8", "9", "19", "7", "-3"]
    project.write_rows("train.jsonl", [{"prompt": f"Row {at}?", "answer": answer} for at, answer in enumerate(answers)])
    project.write_reward(OWN_REWARDS)
    names = ", ".join(f"{project.path}/rewards.py:{name}" for name in re.findall(r"def (\w+)", OWN_REWARDS))
    shown = grpoflow("check", str(project.recipe), f"rewards=[{names}]", "data.eval=null")
    assert re.search(r"`compute_score` gives 1 reference\(s\) no score: \S+, row 5 ", shown)
    assert re.search(r"`contains` takes another row's reference for right in 1: \S+, row 2 \('9' and '19'\)", shown)
    assert "`never` scores the first rows' references no higher" in shown and "`judge` is not proved" in shown
    assert re.search(r"`uneven` gives 1 reference\(s\) less than 1: \S+, row 3 \(0.5\)", shown)
    assert "`fragile` scores the first" not in shown and "row 4, the reward `fragile` raised ZeroDivisionError" in shown
