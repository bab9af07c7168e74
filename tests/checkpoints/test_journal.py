"""Commits, the ledger, and the file that they are compacted into."""

from dataclasses import replace

import numpy as np
import pytest

from checkpoints.journal.entry import Stamp
from checkpoints.journal.group_files import compact, compaction_of, write_commit
from checkpoints.journal.journal import Journal
from checkpoints.journal.size_limit import prune
from grpo.algorithm.rollouts import Episode, Score
from grpo.errors import Damaged
from tests.support.parts import made_up_groups

STAMP = Stamp(0, "settings", environment="code")


@pytest.fixture
def groups():
    """Only the last has images and an episode, which are columns that the other commits lack."""
    rng = np.random.default_rng(0)

    def filled(c):
        arrays = {"logprobs": -rng.random(len(c.ids), np.float32), "versions": rng.integers(0, 3, len(c.ids), np.int32)}
        return replace(c, text="\x00é", score=Score(c.score.total, {"a": c.score.total, "b": None}), **arrays)

    *plain, last = [replace(g, completions=tuple(map(filled, g.completions))) for g in made_up_groups()]
    lost = tuple(replace(c, episode=Episode([], "lost", failure="it hung")) for c in last.completions)
    return [*plain, replace(last, completions=lost, images=(b"png",))]


def commit(journal, groups, name, *, step=1, is_recorded=True):
    journal.commits(step).mkdir(parents=True, exist_ok=True)
    unscored = [group.with_scores([Score(None)] * 4) for group in groups]
    stored = write_commit(journal.folder, f"{journal.commits(step).name}/{name}.parquet", unscored, STAMP)
    if is_recorded:
        journal.add_commit(step, stored, STAMP, 0.5)


def score(journal, groups, step=1):
    journal.add_scores(step, {group.id: [c.score for c in group.completions] for group in groups}, "rewards", 1.0)


def finish(journal, step=1):
    compact(journal.folder, "new", *compaction_of(journal.entry(step)))
    journal.adopt(step, "new")
    journal.remove_commits(step)


def described(groups):
    return [(g.id, g.prompt, g.prompt_ids, g.images, vars(c)) for g in groups for c in g.completions]


def test_it_gives_back_exactly_what_it_got_before_and_after_compaction(tmp_path, groups):
    journal = Journal(tmp_path)
    commit(journal, groups[2:], "second")
    commit(journal, groups[:2], "first")
    score(journal, groups)
    for _ in range(2):
        for reader in (journal, Journal(tmp_path)):
            np.testing.assert_equal(described(reader.read(1).groups), described(groups))
            assert reader.entry(1).stamp == replace(
                STAMP, rewards="rewards", scored=4, seconds={"generate": 1, "score": 1}
            )
        if journal.has_ledger(1):
            finish(journal)
    assert [path.name for path in tmp_path.iterdir()] == ["step-000001.parquet"]


def test_a_commit_counts_only_if_it_is_recorded_and_as_it_was(tmp_path, groups):
    journal = Journal(tmp_path)
    commit(journal, groups[:1], "kept")
    commit(journal, groups[1:2], "replaced")
    score(journal, groups[:2])
    commit(journal, [replace(groups[1], prompt="another")], "replaced", is_recorded=False)
    commit(journal, groups[2:], "late", is_recorded=False)
    entry = Journal(tmp_path).entry(1)
    assert [group.summary.id for group in entry.unscored("rewards")] == [groups[0].id]
    with pytest.raises(Damaged, match=r"replaced\.parquet is damaged"):
        journal.read(1)


def test_damage_to_a_steps_file_is_found(tmp_path, groups):
    commit(journal := Journal(tmp_path), groups, "all")
    finish(journal)
    content = journal.path(1).read_bytes()
    at = content.index(groups[1].completions[2].logprobs[:1].tobytes())
    for damaged in (b"", content[:-9], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
        journal.path(1).write_bytes(damaged)
        with pytest.raises(Damaged):
            journal.entry(1)


@pytest.mark.parametrize(
    ("checkpoints", "room", "kept"),
    [([2, 4, 5], 3.5, [4, 5, 6]), ([2, 4, 5], 0, [5, 6]), ([3], 0, [4, 5, 6]), ([], 0, [1, 2, 3, 4, 5, 6])],
)
def test_the_size_limit_deletes_the_oldest_steps_and_none_that_a_replay_may_need(
    tmp_path, groups, checkpoints, room, kept
):
    journal = Journal(tmp_path)
    for step in range(1, 7):
        commit(journal, groups, "all", step=step)
        finish(journal, step)
    prune([journal], checkpoints, room * journal.path(1).stat().st_size)
    assert journal.steps() == kept
