"""A recipe: every setting of a run."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from grpo.algorithm.settings import Algorithm
from grpo.config.agreement import require_agreement
from grpo.config.cluster import Cluster
from grpo.config.gates import Gate
from grpo.config.parallelism import Megatron
from grpo.config.redaction import redacted, secrets_in
from grpo.config.settings import Count, NonNegative, Positive, Settings, Text, TopP, refuse_clashes
from grpo.data.problems import Split
from grpo.data.sets import ResolvedSet, resolve_sets
from grpo.data.settings import Data, Evaluate
from grpo.rewards.settings import Reward
from grpo.turns.settings import Agent, Environment, Turns

_AROUND_AN_OPENING = 32

ComputeDtype = Literal["bfloat16", "float32"]
Rounding = Literal["unbiased", "nearest"]
BlockName = Annotated[str, Field(pattern=r"^[a-z0-9-]+/[a-z0-9-]+$")]
PublishDtype = Literal["auto", "source", "bfloat16", "float16", "float32"]


class Lora(Settings):
    rank: Annotated[int, Field(ge=1, le=1024)]
    """Train a [LoRA adapter](lora.md) of this rank, and leave the model's own weights as they are."""
    alpha: Positive = 32.0
    """The adapter's output is scaled by this over the rank."""
    targets: Annotated[list[Text], Field(min_length=1)] | None = None
    """Linear layers by name, such as `q_proj`. Unset: all in the language model's blocks."""


class Model(Settings):
    name: Text
    """A Hub name or a folder: [a model with safetensors weights, a LoRA adapter or a checkpoint](models.md)."""
    base: Text | None = None
    """The model that an adapter in `name` goes on. Unset: the one that its config names."""
    revision: Text | None = None
    """A Hub branch, tag or commit. A run stays on the commit that it started with."""
    dtype: Literal["auto"] | ComputeDtype = "auto"
    """What the passes compute in. `auto` is bfloat16 where that is faster. Master weights are always fp32."""
    rounding: Rounding | None = None
    """How master weights become bfloat16 for the passes. `nearest` loses small updates. Unset: `unbiased`."""
    lora: Lora | None = None
    freeze_vision: bool = False
    """Leave the [vision tower](images.md) untrained. With `lora` it always is."""

    @property
    def rounding_in_force(self) -> Rounding:
        """An adapter starts at zero, where bfloat16 is fine enough for any update."""
        return "nearest" if self.lora else self.rounding or "unbiased"


class Teacher(Settings):
    name: Text
    """The frozen model [to distil](distillation.md), given as `model.name` is. It needs the student's vocabulary."""
    revision: Text | None = None
    """A Hub branch, tag or commit. A run stays on the commit that it started with."""
    colocated: bool = True
    """It is sharded over the trainer's GPUs. `false` gives it GPUs of its own."""
    workers: Annotated[int, Field(ge=1, le=65536)] | None = None
    """How many GPUs of its own it is sharded over. Unset: one."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        refuse_clashes({"`workers` needs `colocated: false`": self.workers and self.colocated})
        return self


class Rollout(Settings):
    prompts: Annotated[int, Field(ge=1, le=1_000_000)] = 32
    """Prompts a step."""
    group: Annotated[int, Field(ge=1, le=10_000)] = 8
    """Completions a prompt. Rewards need at least two."""
    max_new_tokens: Count = 512
    """A completion is cut off here. With [tools or turns](tools.md), it is the whole episode."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """Applied by generator and trainer alike. The model's own generation config is not used."""
    top_p: TopP = 1.0
    """Sample from the likeliest tokens that together have this probability. The trainer applies it too."""
    top_k: Annotated[int, Field(ge=2)] | None = None
    """Sample from this many of the likeliest tokens, before `top_p`. The trainer applies it too."""
    staleness: Annotated[int, Field(ge=0, le=8)] = 0
    """The most versions by which a token [may be old](long-rollouts.md). It needs `partial`, or engines apart."""
    partial: bool = False
    """A step takes the groups that finish first. The others [pause for the refit](long-rollouts.md), and go on."""
    router_replay: bool = False
    """For a model with experts: the trainer [uses the experts that the generator chose](models.md#router-replay)."""


class Optimizer(Settings):
    lr: NonNegative = 1e-6
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after warm-up."""
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """Steps over which the rate rises to `lr`."""
    min_lr: NonNegative = 0.0
    """The rate that a linear or cosine schedule falls towards."""
    betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """Applied to matrices, and not to norms and biases."""
    max_grad_norm: Positive | None = 1.0
    """The gradient is scaled down to this norm. `null` turns clipping off."""

    @model_validator(mode="after")
    def _floor_is_reachable(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError("`min_lr` is above `lr`")
        if self.min_lr and self.schedule == "constant":
            raise ValueError("`min_lr` needs a linear or cosine `schedule`")
        return self


class Trainer(Settings):
    backend: Literal["fsdp", "megatron"] = "fsdp"
    """`fsdp` trains any transformers model. `megatron` also splits layers and experts, for [some](megatron.md)."""
    workers: Annotated[int, Field(ge=1, le=65536)] = 1
    """Trainer processes, each with a GPU and its share of the model."""
    microbatch_tokens: Count | None = None
    """Tokens in one pass. It changes memory and speed, and not the gradient. Unset: what fits, up to 16,384."""
    activation_checkpointing: bool | None = None
    """Compute each layer again in the backward pass, and keep far fewer activations. Unset: if the GPU needs it."""
    optimizer_offload: bool | None = None
    """Keep master weights and AdamW's state, 12 bytes a parameter, in host memory. Unset: if the GPU needs it."""
    compile: bool = True
    """On a GPU, compile the output layer unless it is split and, with `fsdp`, the layers of dense models."""
    megatron: Megatron = Megatron()

    @property
    def replicas(self) -> int:
        """Copies of the model, each of which trains on groups of its own."""
        return self.workers // self.megatron.replica_size

    @model_validator(mode="after")
    def _workers_fit_the_split(self) -> Self:
        split, is_megatron = self.megatron, self.backend == "megatron"
        stage = self.workers // split.pipeline_parallel
        clashes = {
            "`megatron` has settings, but `backend` is fsdp": not is_megatron and split != Megatron(),
            "`optimizer_offload` is for the fsdp backend": is_megatron and self.optimizer_offload,
            f"`workers` must be a multiple of {split.replica_size}: tensor x context x pipeline parallel": (
                self.workers % split.replica_size
            ),
            f"`megatron.expert_parallel` must divide the {stage} worker(s) of a pipeline stage": (
                stage % split.expert_parallel
            ),
            "`megatron.sequence_parallel` needs `tensor_parallel` above 1": (
                split.sequence_parallel and split.tensor_parallel == 1
            ),
        }
        refuse_clashes(clashes)
        return self


class Generator(Settings):
    backend: Literal["auto", "torch", "vllm", "megatron"] = "auto"
    """`auto` is `vllm` on a cluster's GPUs, or on a local GPU if vLLM is installed. Otherwise it is `torch`."""
    colocated: bool = True
    """Take turns with the trainer on its GPUs. `false` gives the generator GPUs of its own."""
    workers: Annotated[int, Field(ge=1, le=65536)] | None = None
    """Engines. Unset: as many as the trainer's GPUs hold if colocated, and else one."""
    tensor_parallel: Count = 1
    """GPUs for each engine of vLLM, or of Megatron where that is not colocated."""
    max_batch: Count = 256
    """Completions that an engine decodes at once."""
    bucket_megabytes: Positive = 512
    """Weights move to the generator in buckets of this size, or of the largest tensor's."""
    wake: Literal["staged", "combined"] = "staged"
    """vLLM takes its cache memory back after the refit (`staged`), or with the weights before it (`combined`)."""
    vllm: dict[str, Any] = {}
    """Further engine arguments, checked against the installed vLLM."""


class Checkpoint(Settings):
    every: Count = 10
    """Steps between checkpoints. The last step always has one."""
    keep: Count = 2
    """How many of the newest are kept, besides the best by `publish.metric`. Lowering it deletes no earlier ones."""
    keep_every: Count | None = None
    """Also keep those whose step is a multiple of this, until you delete them."""
    consolidated: bool = False
    """Put a ready Hugging Face tree in each checkpoint, under `model/`."""
    drop_after_publish: bool = False
    """Delete the checkpoints once the run has published. It can then not be extended."""

    @model_validator(mode="after")
    def _kept_steps_are_saved(self) -> Self:
        if self.keep_every and self.keep_every % self.every:
            raise ValueError("`keep_every` must be a multiple of `every`")
        return self


class Journal(Settings):
    max_gigabytes: Positive | None = None
    """Past this, the oldest steps are deleted from [the journal](run-folder.md#the-journal), unless they are needed."""


class Publish(Settings):
    enabled: bool = True
    """`false` ends the run with its last checkpoint, and writes no `model/`."""
    to: Text | None = None
    """A further destination: a folder, or `hf://OWNER/NAME`."""
    checkpoint: Literal["last", "best"] = "last"
    """`best` is the kept checkpoint with the best value of `metric`."""
    metric: Text | None = None
    """What makes a checkpoint [the best](evaluation.md#the-best-checkpoint). Unset: `eval/reward`, or `eval/loss`."""
    dtype: PublishDtype = "auto"
    """`auto` is what the run computed with, and `source` the base model's. A narrower type is rounded without bias."""
    shard_megabytes: Positive = 4000
    """The size of a safetensors file. Writing needs about this much memory."""
    private: bool = True
    """A new Hub repository is private, and a public one is refused."""
    replace: bool = False
    """Let `to` lose a model that this run did not publish. It is not stored with the run."""
    adapter: bool = False
    """With `model.lora`, publish the PEFT adapter instead of the merged model."""


class WeightsAndBiases(Settings):
    project: Text
    """Log to this Weights & Biases project. It needs the extra `wandb`."""
    entity: Text | None = None
    """The project's team or user."""


class Mlflow(Settings):
    uri: Text
    """An MLflow tracking server, a database such as `sqlite:///mlflow.db`, or a folder. It needs the extra `mlflow`."""
    experiment: Text = "grpoflow"
    """The experiment, which is made if it is not there."""


class Track(Settings):
    tensorboard: bool = False
    """Write TensorBoard events to `tensorboard/` in the run folder."""
    wandb: WeightsAndBiases | None = None
    mlflow: Mlflow | None = None

    @property
    def chosen(self) -> list[str]:
        return [name for name, setting in self if setting]


class Timeouts(Settings):
    """Seconds for one call to a worker. `gpu.workers.time_limits` has the defaults."""

    run: Positive | None = None
    """Seconds for the whole run since it was last started, without waits for nodes. Past that it fails, resumably."""
    start: Positive | None = None
    """Seconds to load a worker's model or checkpoint."""
    generate: Positive | None = None
    """Seconds to generate a step's or an evaluation's completions."""
    score: Positive | None = None
    """Seconds to score them."""
    train: Positive | None = None
    """Seconds to train one step."""
    refit: Positive | None = None
    """Seconds for each part of a refit."""
    checkpoint: Positive | None = None
    """Seconds to wait for a save."""


class Recovery(Settings):
    retries: Annotated[int, Field(ge=0, le=50)] = 5
    """How often one task is tried again after a passing fault."""
    backoff_seconds: NonNegative = 1.0
    """The wait before the first retry. It doubles each time, up to five minutes."""
    silence_seconds: Annotated[float, Field(ge=3)] = 120.0
    """A worker or cluster that gives no sign of life for this long counts as frozen."""
    timeouts: Timeouts = Timeouts()


class Recipe(Settings):
    model: Model
    data: Data
    rewards: list[Reward] = []
    tools: Annotated[list[Text], Field(max_length=128)] = []
    """[Functions that the model may call](tools.md): `python`, `file.py:function` or `package.module:function`."""
    environment: Environment | None = None
    agent: Agent | None = None
    turns: Turns = Turns()
    teacher: Teacher | None = None
    output: Text
    """The run folder. Unset: `runs/` and the recipe's name, with `-eval` if it only evaluates."""
    steps: Annotated[int, Field(ge=0, le=999_999)] = 200
    """Steps to train. With 0 the run only evaluates, as `grpoflow eval` does."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the order of prompts, and all sampling."""
    branch_from: Text | None = None
    """Another run's checkpoint, or `RUN/best`. This run goes on from its step, weights and optimizer state."""
    skip_steps: list[Count] = []
    """Steps that neither generate nor train."""
    rollout: Rollout = Rollout()
    algorithm: Algorithm = Algorithm()
    optimizer: Optimizer = Optimizer()
    trainer: Trainer = Trainer()
    generator: Generator = Generator()
    cluster: Cluster = Cluster()
    checkpoint: Checkpoint = Checkpoint()
    journal: Journal = Journal()
    evaluate: Evaluate = Evaluate()
    publish: Publish = Publish()
    track: Track = Track()
    recovery: Recovery = Recovery()
    stop_if: list[Gate] = []
    notify: BlockName | None = None
    """A Prefect notification block to tell when the run fails, such as `slack-webhook/team`."""

    def redacted(self) -> "Recipe":
        """As it may be stored and shown."""
        return Recipe.model_validate(redacted(self.model_dump()))

    @property
    def secrets(self) -> tuple[str, ...]:
        return secrets_in(self.model_dump())

    @property
    def sets(self) -> list[ResolvedSet]:
        sets = resolve_sets(self.data, self.rewards, self.tools, self.environment)
        for at, one in enumerate(sets):
            if self.algorithm.is_supervised and one.id.split == "train":
                sets[at] = replace(one, rewards=[])
            elif self.agent and all(reward.name != "agent" for reward in one.rewards):
                sets[at] = replace(one, rewards=[*one.rewards, Reward(name="agent")])
        return sets

    def sets_of(self, split: Split) -> list[ResolvedSet]:
        return [one for one in self.sets if one.id.split == split]

    def pass_marks(self, split: Split) -> dict[str | None, dict[str, float]]:
        """By the name of the set, and then by the label of the reward."""
        return {one.id.name: one.pass_marks for one in self.sets_of(split)}

    @property
    def reward_labels(self) -> list[str]:
        return list(dict.fromkeys(reward.label for one in self.sets for reward in one.rewards))

    @property
    def reward_weights(self) -> dict[str, float]:
        """By dotted keys, to show them among other settings."""
        return {
            f"data.{one.id.split}.{one.id.name}." * bool(one.id.name) + f"rewards.{reward.label}": reward.weight
            for one in self.sets
            for reward in one.rewards
        }

    @property
    def has_turns(self) -> bool:
        return bool(self.agent) or any(one.tools or one.environment for one in self.sets)

    @property
    def evaluates_by_loss(self) -> bool:
        """Without rewards, `sft` and distillation measure their own loss on the held-out rows."""
        has_a_loss = self.algorithm.is_supervised or self.teacher is not None
        return has_a_loss and self.data.has_eval and not any(one.rewards for one in self.sets_of("eval"))

    def has_given_replies(self, split: Split) -> bool:
        """Whether the completions come from the data, and not from a generator."""
        return self.algorithm.is_supervised and (split == "train" or self.evaluates_by_loss)

    @property
    def needs_generator(self) -> bool:
        return not self.algorithm.is_supervised or (self.data.has_eval and not self.evaluates_by_loss)

    @property
    def group_size(self) -> int:
        return 1 if self.algorithm.is_supervised else self.rollout.group

    @property
    def trains_without_advantage(self) -> bool:
        """Whether a completion can have a gradient although its reward is like the others' in its group."""
        algorithm = self.algorithm
        return bool(
            algorithm.kl or algorithm.entropy_bonus or algorithm.loss or algorithm.is_supervised or self.teacher
        )

    @property
    def longest_completion(self) -> int:
        """With an environment's first observation, which joins the prompt."""
        opening = (
            self.turns.max_observation_tokens + _AROUND_AN_OPENING if any(one.environment for one in self.sets) else 0
        )
        return opening + max(self.rollout.max_new_tokens, self.evaluate.max_new_tokens or 0)

    @model_validator(mode="before")
    @classmethod
    def _count_the_environments_reward(cls, tree: Any) -> Any:
        for key in ("environment", "agent") if isinstance(tree, dict) else ():
            if tree.get(key) and isinstance(listed := tree.get("rewards") or [], list):
                names = [reward.get("name") if isinstance(reward, dict) else reward for reward in listed]
                return tree | {"rewards": listed if key in names else [*listed, key]}
        return tree

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        require_agreement(self)
        return self
