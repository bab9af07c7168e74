"""Other people's data and rewards, and each algorithm, through the real flow."""

import pytest

from grpo.errors import BadInput, RewardFailed
from tests.flows.test_resume import interrupt
from tests.support.needs import long
from tests.support.shapes import SHAPES

pytestmark = pytest.mark.slow

SIGNATURES = """
def own(completion, answer):
    assert answer.isdigit()
    return len(completion)

async def trl(prompts, completions, completion_ids, **columns):
    return [len(c if isinstance(c, str) else c[0]["content"]) for c in completions]

def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(solution_str), "acc": int(ground_truth) < 9}
"""
SHORT = ("steps=1", "data.eval=null", "publish.enabled=false")


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_trains_with_each_signature(project, inline, shape):
    project.write_rows("train.jsonl", [SHAPES[shape](f"What is {n}?", str(n)) for n in range(4)])
    project.write_reward(SIGNATURES)
    file = project.path / "rewards.py"
    project.flow(*SHORT, f"rewards=[{file}:own, {file}:trl, {file}:verl]")
    (line,) = project.learning()
    assert line["reward/own"] == line["reward/trl"] == line["reward/verl"] == pytest.approx(line["reward/mean"] / 3)
    assert (line["reward/verl/acc"], line["grad_norm"] > 0) == (1, True)


def test_the_rewards_of_trl_train(project, inline):
    import trl.rewards

    arguments = {
        "get_cosine_scaled_reward": {"max_len": 8},
        "get_soft_overlong_punishment": {"max_completion_len": 8, "soft_punish_cache": 6},
    }
    rewards = [
        {"name": f"trl.rewards:{name}", "args": arguments.get(name, {})}
        for name in trl.rewards.__all__
        if "_rewards" not in name
    ]
    project.write_rows("train.jsonl", [SHAPES["math"](f"What is {n}?", str(n)) for n in range(4)])
    project.flow(*SHORT, f"rewards={rewards}")
    (line,) = project.learning()
    assert len(rewards) >= 6
    assert all(isinstance(line[f"reward/{reward['name'].partition(':')[2]}"], float) for reward in rewards)
    assert line["grad_norm"] > 0


@pytest.mark.parametrize("name", ["dapo", "gspo", *map(long, ("grpo", "dr_grpo", "cispo", "rloo"))])
def test_each_preset_raises_the_reward(project, inline, name):
    settings = ("steps=15", "optimizer.lr=5e-3", "rollout.prompts=4", "checkpoint.every=15", "data.eval=null")
    project.flow(*settings, f"algorithm={{name: {name}, updates: 2}}")
    rewards = [line["reward/mean"] for line in project.learning()]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:2]) / 2 + 0.25


def test_dynamic_sampling_resumes_between_rounds_and_scores_each_round_once(project, inline):
    project.write_reward(
        "def letters(completion, n):\n"
        f"    open('{project.path}/calls', 'a').write('.')\n"
        "    return len(completion) * (n == 0 or n == 1)"
    )
    settings = ("steps=3", "algorithm.name=dapo", "data.eval=null")
    project.flow(*settings, output="undisturbed")
    rounds = [line["rounds"] for line in project.learning("undisturbed")]
    assert min(rounds) > 1
    assert inline.count("generate") == sum(rounds) == (project.path / "calls").stat().st_size / 12
    interrupt(project, inline, "score", 2, *settings)
    interrupt(project, inline, "generate", rounds[0], *settings)
    project.flow(*settings)
    assert (project.weights(), project.learning()) == (project.weights("undisturbed"), project.learning("undisturbed"))
    assert (project.path / "calls").stat().st_size == 2 * 12 * sum(rounds)


def test_a_retried_stage_does_not_pay_the_judge_again(project, inline):
    (project.path / "judge.py").write_text(
        f"async def judge(completion):\n    open('{project.path}/calls', 'a').write('.')\n    return len(completion)"
    )
    project.write_reward(
        f"import os, time\ndef letters(completion):\n"
        f"    while not os.path.exists('{project.path}/calls'): time.sleep(0.01)\n    1 / 0"
    )
    settings = (*SHORT, f"rewards=[{project.path}/judge.py:judge, {project.path}/rewards.py:letters]")
    with pytest.raises(RewardFailed):
        project.flow(*settings)
    project.write_reward("def letters(completion): return 1")
    project.flow(*settings)
    assert ((project.path / "calls").stat().st_size, project.folder.rollouts.steps_with_commits()) == (12, [])


def test_a_held_out_share_is_evaluated_as_the_settings_say(project, inline):
    project.write_rows("train.jsonl", [{"prompt": f"About {n}"} for n in range(20)])
    evaluate = "evaluate={prompts: 3, samples: 5, temperature: 0.8, top_k: 50, max_new_tokens: 2}"
    settings = ("data={eval: null, holdout: 0.25}", evaluate, "steps=5", "rollout.top_p=0.9")
    project.flow(*settings)
    groups = project.folder.evaluations.read(0).groups
    trained = {group.prompt for step in range(1, 6) for group in project.folder.rollouts.read(step).groups}
    assert (len(trained), trained & {group.prompt for group in groups}) == (15, set())
    assert [len({tuple(c.ids) for c in group.completions}) for group in groups] == [5, 5, 5]
    assert max(len(c.ids) for group in groups for c in group.completions) == 2
    assert max(line["logprob_error"] for line in project.learning()[1:]) < 1.001
    with pytest.raises(BadInput, match=r"another `data\.holdout`"):
        project.flow(*settings, "data.holdout=0.5")


def test_leaked_prompts_and_a_stall_are_reported(project, inline):
    project.write_reward("def letters(completion): return 0")
    project.flow(f"data.eval={project.path}/train.jsonl")
    leak, stall = project.events("warning")
    assert "100% of the evaluation prompts are trained on" in leak["message"]
    assert (stall["step"], "every completion gets 0" in stall["message"]) == (3, True)
