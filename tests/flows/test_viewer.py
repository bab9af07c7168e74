"""The rollout viewer, in a real browser, on what real runs have left."""

import math
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from checkpoints.run_folder import RunFolder
from grpo.errors import RewardFailed
from tests.flows.test_lora_images_turns import turns
from tests.flows.test_resume import interrupt
from tests.flows.test_seeing import MARKUP
from tests.support import environments
from tests.support.browser import browser_page

pytestmark = pytest.mark.slow


@contextmanager
def viewer_of(grpoflow, *runs):
    """Fails if the page has asked for anything but its own files, or has had an error."""
    address, seen = grpoflow("view", *map(str, runs)).split()[-1], []
    with browser_page() as page:
        page.on("request", lambda request: request.url.startswith(address.rpartition("/")[0]) or seen.append(request))
        page.on("pageerror", lambda error: seen.append(error))
        page.goto(address)
        yield page
    assert not seen


def choose(page, **choices):
    for name, value in choices.items():
        control = page.locator(f"[name={name}]")
        is_list = control.evaluate("control => control.matches('select')")
        control.select_option(str(value)) if is_list else control.fill(str(value))
        page.wait_for_url(lambda url, name=name, value=value: (f"{name}=" in url) == (value != ""))
        page.wait_for_function("() => !isTyping")


def expect_count(page, completions):
    expect(page.locator("#status")).to_contain_text(f"{len(completions)} completion", use_inner_text=True)
    assert page.locator("#status").inner_text().split()[0] == str(len(completions))


def test_filters_find_what_the_journal_holds_and_text_stays_text(project, grpoflow):
    rows = [{"prompt": f"{MARKUP} [{n}]", "answer": "<b>1</b>"} for n in range(5)]
    project.write_rows("train.jsonl", rows)
    project.write_reward("def letters(completion): return {'score': sum(map(str.isalpha, completion)), '<i>': 1}")
    project.flow("rollout.max_new_tokens=12", "steps=8", "data.system_prompt=<u>Be brief.</u>")
    groups = [group for step in range(1, 9) for group in project.folder.rollouts.read(step).groups]
    everything = [(group, one) for group in groups for one in group.completions]
    middle = sorted(one.score.total for _, one in everything)[48]

    with viewer_of(grpoflow, project.folder.path) as page:
        expect(page.locator("#status")).to_have_text("12 completions in 3 groups.")
        for shown in ("Step 8", MARKUP, "Reference: <b>1</b>", "<u>Be brief.</u>", "not counted: letters/<i> 1"):
            expect(page.locator(".group").first).to_contain_text(shown)
        assert page.locator("main script, main img, main i, main u").count() == 0

        choose(page, step="all")
        expect(page.locator("#status")).to_have_text("96 completions in 24 groups.")
        assert page.locator(".group").count() == 20
        page.get_by_role("button", name="Show more").click()
        expect(page.locator(".group")).to_have_count(24)

        for choices, is_wanted in (
            ({"minReward": middle}, lambda _, one: one.score.total >= middle),
            ({"maxLength": 11}, lambda _, one: len(one.ids) <= 11),
            ({"ending": "tokens"}, lambda _, one: one.truncated),
            ({"search": "&AMP; [3"}, lambda group, _: group.problem_index == 3),
        ):
            wanted = [one for group, one in everything if is_wanted(group, one)]
            assert 0 < len(wanted) < len(everything)
            choose(page, **choices)
            expect_count(page, wanted)
            page.go_back()
            expect_count(page, everything)

        page.get_by_role("button", name="This prompt across steps").first.click()
        same = [group for group in groups if group.problem_index == groups[0].problem_index]
        titles = [f"Step {group.id.step}, prompt {group.problem_index}" for group in same]
        expect(page.locator(".group > header > b")).to_have_text(titles)

        page.locator("[name=shade]").check()
        tokens, first = page.locator(".completion").first.locator(".token"), same[0].completions[0]
        expect(tokens).to_have_count(len(first.ids))
        shown = tokens.evaluate_all("tokens => tokens.map(token => parseFloat(token.title))")
        assert shown == pytest.approx([100 * math.exp(logprob) for logprob in first.logprobs], rel=0.01)

        choose(page, problem="", split="eval", step=0)
        expect(page.locator(".group").first).to_contain_text("And about 100?")


def test_episodes_are_conversations_and_runs_are_laid_over_each_other(project, grpoflow, tiny):
    project.flow(*turns(project, tiny), "steps=2", "data.eval=null")
    other = shutil.copytree(project.folder.path, project.path / "<b>other", symlinks=True)
    RunFolder(other).rollouts.path(1).write_bytes(b"spoiled")
    episodes = [one.episode for group in project.folder.rollouts.read(2).groups for one in group.completions]
    assert "It is left out." in grpoflow("view", str(other))

    with viewer_of(grpoflow, project.folder.path, other) as page:
        expect(page.locator(".completion")).to_have_count(12)
        roles = [role.partition(":")[0] for role in page.locator(".role").all_inner_texts()]
        assert roles == [message["role"] for one in episodes if one.messages[1:] for message in one.messages]
        assert {"assistant", "tool"} <= set(roles)
        choose(page, view="curves", metric="reward/mean")
        expect(page.locator("svg")).to_have_count(1)
        assert (page.locator("svg polyline").count(), page.locator("svg b").count()) == (2, 0)
        expect(page.locator("svg")).to_contain_text("<b>other")


def test_reasoning_is_folded_until_a_search_finds_something_in_it(project, grpoflow):
    reply = {"role": "assistant", "content": "<think>Perhaps seven.</think>Eight, 八 🎲."}
    project.write_rows("train.jsonl", [{"messages": [{"role": "user", "content": f"{n}?"}, reply]} for n in range(5)])
    project.write_rows("held.jsonl", [{"messages": [{"role": "user", "content": "And this?"}, reply]}])
    project.flow(
        "algorithm.name=sft", "rewards=[]", f"data.eval={project.path}/held.jsonl", "steps=1", "publish.enabled=false"
    )
    with viewer_of(grpoflow, project.folder.path) as page:
        reasoning = page.get_by_text("Perhaps seven.").first
        expect(page.get_by_text("Eight,").first).to_be_visible()
        expect(reasoning).to_be_hidden()
        choose(page, search="seven")
        expect(reasoning).to_be_visible()

        page.locator("[name=shade]").check()
        expect(page.locator(".group").first).to_contain_text("no probabilities")
        choose(page, split="eval")
        expect(page.locator("pre:has(.token)")).to_contain_text(reply["content"])


def test_a_later_call_reads_only_the_new_steps_and_drops_what_is_gone(project, grpoflow):
    def files():
        return {file: file.stat().st_mtime_ns for file in project.folder.viewer.glob("data/*-tokens.js")}

    settings = ("data.eval=null", "publish.enabled=false")
    project.flow("steps=2", *settings)
    grpoflow("view", str(project.folder.path))
    before = files()
    project.flow("steps=3", *settings)
    project.folder.rollouts.path(1).unlink()
    grpoflow("view", str(project.folder.path))
    assert (len(before), len(files()), len(before.items() & files().items())) == (2, 2, 1)
    assert "is no run folder" in grpoflow("view", str(project.path), status=2)


def test_steps_from_before_a_change_or_a_stop_are_not_shown_as_what_they_are_not(project, inline, grpoflow):
    project.write_reward("def letters(completion, step): return len(completion) / (step != 3)")
    interrupt(project, inline, "generate", 2, "data.eval=null", "data.system_prompt=First", "checkpoint.every=1")
    with pytest.raises(RewardFailed):
        project.flow("data.eval=null", "data.system_prompt=Second", "publish.enabled=false")
    with viewer_of(grpoflow, project.folder.path) as page:
        expect(page.locator(".completion").first).to_contain_text("This has not been scored yet.")
        choose(page, step="all")
        expect(page.locator(".group")).to_have_count(9)
        assert ["Second" in text for text in page.locator(".group").all_inner_texts()] == [False] * 3 + [True] * 6


def test_a_prompt_is_not_followed_to_steps_where_its_number_stood_for_another(project, inline, grpoflow):
    settings = (f"data.eval={project.path}/train.jsonl", "evaluate.every=1", "publish.enabled=false")
    interrupt(project, inline, "generate", 3, "steps=3", "checkpoint.every=1", *settings)
    project.flow("steps=3", "evaluate.prompts=2", *settings)
    evaluations = project.folder.evaluations
    seconds = {step: next(g for g in evaluations.read(step).groups if g.problem_index == 1) for step in range(4)}
    assert seconds[0].prompt != seconds[3].prompt
    with viewer_of(grpoflow, project.folder.path) as page:
        for clicked in (0, 3):
            choose(page, split="eval", problem=1, step=clicked)
            page.get_by_role("button", name="This prompt across steps").click()
            same = [step for step, group in seconds.items() if group.prompt == seconds[clicked].prompt]
            expect(page.locator(".group > header > b")).to_have_text([f"Step {step}, prompt 1" for step in same])
            choose(page, problem="")


def test_a_killed_runs_last_step_is_shown_from_its_commits_and_a_damaged_tokenizer_costs_only_the_tokens_text(
    project, inline, grpoflow, monkeypatch
):
    monkeypatch.setattr("tasks.compaction._MOST_BYTES_ON_A_STOP", 0)
    interrupt(project, inline, "compact", 3, "data.eval=null")
    assert project.folder.rollouts.paths(3) == [project.folder.rollouts.commits(3)]
    for file in project.folder.path.rglob("tokenizer.json"):
        file.unlink()  # It may be a link to the model that the tests share.
        file.write_text("{")
    assert "Tokens are shown as their ids." in grpoflow("view", str(project.folder.path))
    first = project.folder.rollouts.read(3).groups[0].completions[0]
    with viewer_of(grpoflow, project.folder.path) as page:
        expect(page.locator("#status")).to_have_text("12 completions in 3 groups.")
        expect(page.locator(".group").first).to_contain_text("Step 3")
        expect(page.locator(".completion").first).to_contain_text(f"Reward {first.score.total:g} ")
        page.locator("[name=shade]").check()
        expect(page.locator(".completion").first.locator(".token")).to_have_text([f"[{id}]" for id in first.ids])
    for commit in project.folder.rollouts.commits(3).glob("*.parquet"):
        commit.write_bytes(b"spoiled")
    said = grpoflow("view", str(project.folder.path))
    assert "Its groups are left out." in said and "step-000003.parquet" not in said


def test_each_set_has_its_own_tools_and_can_be_viewed_alone(project, grpoflow, tiny):
    tool = shutil.copy(environments.__file__, project.path / "world.py")
    plain = {"name": "plain", "source": f"{project.path}/eval.jsonl"}
    sets = [plain, {"name": "adding", "source": f"{project.path}/train.jsonl", "tools": [f"{tool}:add"]}]
    settings = (
        "rollout={prompts: 4, max_new_tokens: 120}",
        "turns={max: 3, max_reply_tokens: 10}",
        "publish.enabled=false",
    )
    project.flow(f"model.name={tiny('calling')}", f"data={{train: {sets}, eval: null}}", "steps=1", *settings)
    with viewer_of(grpoflow, project.folder.path) as page:
        for name in ("plain", "adding"):
            choose(page, set=name)
            expect(page.locator(".group > header > b")).to_contain_text([f"Step 1, {name}, "] * 2)
            expect(page.locator("#status")).to_have_text("8 completions in 2 groups.")
            assert (page.locator(".call").count() > 0) == (name == "adding")
