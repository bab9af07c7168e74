"""Plans, groups and a plain reference, for tests that need no flow."""

import io
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from PIL import Image
from transformers import AutoProcessor, TopKLogitsWarper, TopPLogitsWarper

from checkpoints.base_model import fetch_model
from checkpoints.model_config import auto_class, read_config
from checkpoints.saving import join_shares, write_share
from checkpoints.store import CheckpointStore, Manifest
from gpu.environments.pool import NO_ENVIRONMENTS
from gpu.generators.rollout import Rollout
from gpu.machine.hardware import find_hardware
from gpu.preflight.model_survey import read_architecture
from gpu.refit.broadcast_group import BroadcastGroup
from gpu.refit.coordination import Refits
from gpu.refit.local_channel import LocalChannel
from gpu.trainers.fsdp import FsdpTrainer
from gpu.workers.groups import Pending, WorkerGroup
from grpo.algorithm.evaluations import Evaluation
from grpo.algorithm.rollouts import Assignment, Completion, Group, GroupId, Score
from grpo.config.recipe_files import load_recipe
from grpo.data.problems import Problem
from grpo.planning.plan import Hardware, make_plan
from tests.support.models import EOS

CPU = Hardware(cores=1, gpu=None, has_bfloat16=False, has_vllm=True)


def plan_for(folder, *overrides, device="cpu", longest_prompt=256):
    defaults = [f"model.name={folder}", "model.dtype=float32", "generator.backend=torch", "rollout.max_new_tokens=24"]
    defaults.append("algorithm.aggregation=null")
    recipe = load_recipe("quickstart", [*defaults, *overrides])
    return make_plan(
        recipe, CPU if device == "cpu" else find_hardware(), read_architecture(folder, recipe.model), longest_prompt
    )


def whole_gradient(trainer):
    """The sums so far that fall to this rank, under the names in files."""
    return trainer._sharded.share_on_host(trainer.optimizer.gradients(), copy=True)


def made_up_groups(rewards=((1, 0, 0.5, 0), (0, 0, 0, 1), (1, 1, 1, 1), (1, None, 0, 0.5))):
    rng = np.random.default_rng(0)

    def completion(length, reward):
        ids = np.append(rng.integers(0, 200, length - 1), EOS).astype(np.int32)
        return Completion(ids, np.zeros(length, np.float32), np.ones(length, bool), "", False, Score(reward))

    return [
        Group(
            GroupId(1, 0, slot),
            0,
            "the same text in every group",
            rng.integers(0, 200, 5 + 6 * slot).astype(np.int32),
            tuple(map(completion, np.roll([1, 3, 7, 20], slot), scores)),
        )
        for slot, scores in enumerate(rewards)
    ]


def assignments(count=3, text="What comes next?"):
    problems = [Problem(f"row {at}", text + " Go on." * at) for at in range(count)]
    return [Assignment(GroupId(1, 0, at), at, problem, 1000 * at) for at, problem in enumerate(problems)]


def scored(groups):
    return [
        replace(g, completions=tuple(replace(c, score=Score(float(at % 3))) for at, c in enumerate(g.completions)))
        for g in groups
    ]


def plain_model(folder):
    config = read_config(folder)
    return (
        auto_class(config)
        .from_pretrained(folder, config=config, dtype=torch.float32, attn_implementation="eager")
        .eval()
    )


def _plain_image_inputs(model, sequence, images):
    if not images:
        return {}
    processor = AutoProcessor.from_pretrained(model.config.name_or_path)
    inputs = dict(processor.image_processor([[Image.open(io.BytesIO(image)) for image in images]], return_tensors="pt"))
    kinds = (sequence[None] == processor.image_token_id).int()
    return inputs | ({"mm_token_type_ids": kinds} if "image_grid_thw" in inputs else {})


def samples_of(generator, requests, sampling, stop_ids=frozenset()):
    stream, found = generator.stream(sampling, frozenset(stop_ids)), {}
    sample_ids = [[(at, copy) for copy in range(sampling.completions)] for at in range(len(requests))]
    for request, own in zip(requests, sample_ids, strict=True):
        stream.add(replace(request, copies=len(own)), own)
    while stream.is_busy:
        found |= stream.advance()
    return [[found[sample_id] for sample_id in own] for own in sample_ids]


def plain_logprobs(model, prompt_ids, ids, temperature=1.0, top_p=1.0, top_k=None, images=()):
    sequence = torch.tensor([*prompt_ids, *ids], dtype=torch.long)
    logits = (
        model(sequence[None], **_plain_image_inputs(model, sequence, images)).logits[0, len(prompt_ids) - 1 : -1]
        / temperature
    )
    if top_k:
        logits = TopKLogitsWarper(top_k)(None, logits)
    if top_p < 1:
        logits = TopPLogitsWarper(top_p)(None, logits)
    return logits.log_softmax(-1)[range(len(ids)), sequence[len(prompt_ids) :]]


def sampled_logprobs(model, group, completion, **options):
    """Of the tokens that are trained on. Each run of them, or each branch, is a plain sequence with its own context."""
    if completion.parents is None:
        found = plain_logprobs(model, group.prompt_ids, completion.ids, images=group.images, **options)
        return found[torch.from_numpy(completion.loss_mask)]
    ids, prompt, runs = [*group.prompt_ids, *completion.ids], len(group.prompt_ids), []
    for at in np.flatnonzero(completion.loss_mask):
        if not runs or completion.parents[at] != runs[-1][-1]:
            runs.append([])
        runs[-1].append(prompt + at)
    found = []
    for run in runs:
        context, place = [], run[0]
        while (place := completion.parents[place - prompt] if place >= prompt else place - 1) >= 0:
            context.insert(0, ids[place])
        found.append(plain_logprobs(model, context, [ids[at] for at in run], **options))
    return torch.cat(found)


def plain_loss(model, groups, *, temperature=1.0, by_token=False, reference=None, kl=0.0):
    """GRPO as in the paper: one sequence at a time, with nothing packed, chunked or skipped."""
    losses = []
    for group in groups:
        completions = [c for c in group.completions if c.score.total is not None]
        rewards = torch.tensor([float(c.score.total) for c in completions])
        for completion, advantage in zip(completions, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            logprobs = sampled_logprobs(model, group, completion, temperature=temperature)
            loss = -advantage * (logprobs - logprobs.detach()).exp()
            if kl:
                gap = sampled_logprobs(reference, group, completion, temperature=temperature).detach() - logprobs
                loss = loss + kl * (gap.exp() - gap - 1)
            losses.append(loss)
    return torch.cat(losses).mean() if by_token else torch.stack([loss.mean() for loss in losses]).mean()


def roll_out(generator, tokenizer, assignments, sampling, environments=NO_ENVIRONMENTS, **options):
    rollout, groups = Rollout(generator, tokenizer, sampling, environments, **options), []
    rollout.add(assignments)
    while rollout.is_busy:
        groups += rollout.advance()
    return sorted(groups, key=lambda group: group.id)


def refit(trainer, generator, version, tamper=lambda spans: spans):
    """Between two workers in this process, through the flow's own coordination. Returns the number of buckets."""
    channel = LocalChannel if trainer._plan.request.colocated else BroadcastGroup
    buckets, send = [], channel.send

    def counted(channel, bucket, spans):
        buckets.extend([spans] * bool(spans))
        send(channel, bucket, tamper(spans))

    manager = DirectManager()
    trainers, engine = manager.group_of(trainer, version), manager.group_of(generator)
    with mock.patch.object(channel, "send", counted):
        Refits(manager, trainer._plan).refit(trainers, [engine])
    return len(buckets)


class DirectManager:
    """Calls workers in this process. The trainer's transfer gets a thread, as it waits for the engine's."""

    reservation = SimpleNamespace(rendezvous_folder=None)

    def __init__(self):
        self._workers, self._threads = {}, []

    def group_of(self, worker, version=None):
        self._workers[group := WorkerGroup("trainer", 0, ["worker"], [], [], version)] = worker
        return group

    def call(self, limit, group, call):
        return [call(self._workers[group], 0)]

    def call_each(self, limit, groups, call):
        return [self.call(limit, group, call) for group in groups]

    def submit(self, group, call):
        pending = Pending(group, "", is_over=True)
        if group.version is None:
            pending.results = self.call("", group, call)
        else:
            self._threads.append(threading.Thread(target=lambda: pending.results.extend(self.call("", group, call))))
            self._threads[-1].start()
        return pending

    def wait(self, *_):
        for thread in self._threads:
            thread.join()

    finish = wait


def trained_checkpoint(folder, parent, *overrides):
    """A trainer after one large update, and its committed checkpoint."""
    plan = plan_for(folder, *overrides)
    trainer = FsdpTrainer(folder, plan)
    trainer.accumulate(made_up_groups())
    trainer.apply(1e-2)
    return trainer, committed_checkpoint(trainer, folder, plan, parent)


def committed_checkpoint(trainer, folder, plan, parent):
    model, store = fetch_model(str(folder)), CheckpointStore(parent / "checkpoints")
    results = {"metrics": {}, "evaluations": {1: 0.75}, "history": [Evaluation(step=1, reward=0.75)]}
    draft = Manifest(step=1, versions={}, model=model, recipe=plan.recipe, dtype=plan.dtype, **results)
    write_share(trainer.snapshot(), store.folder / "new", 0)
    store.commit(store.folder / "new", join_shares(store.folder / "new", draft))
    return store.path(1)
