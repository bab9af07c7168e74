"""The `data` and `evaluate` sections of a recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from grpo.config.settings import Count, NonNegative, Settings, Text, TopP, refuse_clashes
from grpo.data.set_settings import EvalSources, TrainSources
from grpo.turns.calls import FORMATS

PROMPT_SETTINGS = {
    "prompt_column",
    "answer_column",
    "template",
    "system_prompt",
    "chat_template",
    "chat_template_args",
    "image_column",
    "processor_args",
}


FORMAT_1_TOOL_FORMATS = ["Hermes", "Qwen XML", "Mistral", "Llama"]


def _known_format(name: str) -> str:
    if name not in FORMATS:
        raise ValueError(f"should be one of {', '.join(FORMATS)}")
    return name


class Data(Settings):
    train: TrainSources | None = None
    """A file, a pattern with `*`, a folder, a Hub data set as `OWNER/NAME`, or [a list of sets](mixing.md)."""
    eval: EvalSources | None = None
    """Held-out prompts, given in the same way. A set here has no `weight`."""
    subset: Text | None = None
    """The configuration of a Hub data set or folder that has several."""
    eval_subset: Text | None = None
    """The same for `data.eval`. Unset: `subset`, if that is the same data set."""
    train_split: Text | None = None
    """The split of a Hub data set or folder to train on. Unset: `train`."""
    eval_split: Text | None = None
    """The split to evaluate on: of `data.eval`, or else of `data.train`. Unset: `test`, or else `validation`."""
    revision: Text | None = None
    """A branch, tag or commit of `data.train` on the Hub. A run stays on the commit that it started with."""
    holdout: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of `data.train` that is kept back for evaluation, from each of its sets."""
    rest_solved: Annotated[int, Field(ge=1, le=100)] | None = None
    """A prompt whose completions all pass [sits out](mixing.md#resting-solved-prompts) this many epochs."""
    exclude_eval: bool | None = None
    """Leave prompts that are also in `eval` out of training. Unset: yes, unless that is the training set itself."""
    strict: bool = True
    """Refuse data that would [probably be misread](data.md#what-is-refused). `false` takes it as it is."""
    prompt_column: Text | None = None
    """The column with the prompt, if it has none of the usual names. A dot reaches into a column."""
    answer_column: Text | None = None
    """The same for the reference answer."""
    completion_column: Text | None = None
    """The same for the reply that [`sft`](sft.md) trains on."""
    image_column: Text | Literal[False] | None = None
    """The same for [images](images.md), whose usual names are `image` and `images`. `false` ignores these."""
    processor_args: dict[str, Any] = {}
    """Settings of the model's image processor, such as `do_image_splitting` or `max_pixels`."""
    template: Text | None = None
    """A Jinja template for the user's message. It can use `{{ prompt }}` and every column."""
    system_prompt: Text | None = None
    """Put before each prompt that has no system message of its own."""
    chat_template: bool = True
    """`false` gives prompts to the model as plain text, as for a model without a chat template."""
    chat_template_args: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    tool_formats: list[Annotated[str, AfterValidator(_known_format)]] | None = None
    """The [formats of tool calls](tools.md) to look for in the template. Without a match, the prompt teaches Hermes."""
    stop_at_end_of_turn: bool = True
    """End a reply where the chat template [ends a turn](models.md#where-a-reply-ends), also in a base model."""
    max_prompt_tokens: Count | None = None
    """Longer prompts are counted and skipped. Unset: what the context leaves, and for an agent 4,096 at most."""

    @property
    def readings(self) -> list[str]:
        """Settings that format 1 did not have, where they differ from what it did, so its fingerprints still hold."""
        formats = ["tool_formats"] * (self.tool_formats != FORMAT_1_TOOL_FORMATS)
        return [name for name in ("strict", "stop_at_end_of_turn") if getattr(self, name)] + formats

    @property
    def has_eval(self) -> bool:
        return bool(self.eval or self.eval_split or self.holdout)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        has_sets, has_eval_sets = isinstance(self.train, list), isinstance(self.eval, list)
        of_a_source = [key for key in ("subset", "train_split", "revision") if has_sets and getattr(self, key)]
        if has_eval_sets or (has_sets and not self.eval):
            of_a_source += [key for key in ("eval_subset", "eval_split") if getattr(self, key)]
        lists = [sets for sets in (self.train, self.eval) if isinstance(sets, list)]
        everything = [one for sets in lists for one in sets]
        # Metrics are called eval/NAME/reward, beside eval/reward/LABEL.
        taken = [one.name for one in everything if one.name in ("reward", "unscored")]
        twice = [a.name for sets in lists for at, a in enumerate(sets) if a.name in (b.name for b in sets[:at])]
        revisions = {(one.source, one.revision) for one in everything if one.revision}
        refuse_clashes(
            {
                f"`{''.join(of_a_source[:1])}` is for a single source. In a list, give it in the set": (of_a_source),
                f"two sets are called `{''.join(twice[:1])}`": twice,
                f"a set cannot be called `{''.join(taken[:1])}`, which is a metric": taken,
                "two sets have one `source` and different revisions": len(dict(revisions)) < len(revisions),
                "a set's `revision` is for a data set on the Hub": any(not s.startswith("hf://") for s, _ in revisions),
                "`holdout` and `eval_split` need `train`": (
                    not self.train and (self.holdout or (self.eval_split and not self.eval))
                ),
                "`holdout` is for when there is no `eval` or `eval_split`": (
                    self.holdout and (self.eval or self.eval_split)
                ),
                "`chat_template_args` is set, but `chat_template` is false": (
                    self.chat_template_args and not self.chat_template
                ),
                "`eval_subset` needs `eval` or `eval_split`": self.eval_subset and not (self.eval or self.eval_split),
                "`revision` is for a data set on the Hub": self.revision and not str(self.train).startswith("hf://"),
            }
        )
        return self


class Evaluate(Settings):
    every: Count = 10
    """Steps between evaluations. There is also one before the first step and after the last."""
    prompts: Count | None = None
    """Use at most this many prompts of each held-out set: the same random choice each time."""
    samples: Annotated[int, Field(ge=1, le=10_000)] = 1
    """Completions a prompt."""
    pass_at: Annotated[list[Count], Field(max_length=32)] = []
    """Report [pass@k](evaluation.md) for each of these k."""
    temperature: NonNegative = 0.0
    """0 is greedy."""
    top_p: TopP = 1.0
    """As in `rollout`."""
    top_k: Count | None = None
    """As in `rollout`."""
    max_new_tokens: Count | None = None
    """Unset: as in `rollout`."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        refuse_clashes(
            {
                "`pass_at` has a number above `samples`": any(k > self.samples for k in self.pass_at),
                "`temperature` is 0, or at least 0.01": 0 < self.temperature < 0.01,
                "`samples`, `top_p` and `top_k` need a `temperature` above 0": (
                    not self.temperature and (self.samples > 1 or self.top_p < 1 or self.top_k)
                ),
            }
        )
        return self
