"""Finds out how a model's layers read earlier tokens, by following a forward pass that computes nothing."""

import copy
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import AttentionInterface, AttentionMaskInterface

from checkpoints.model_config import auto_class
from gpu.models.delta_net import delta_net_layers
from gpu.models.transformers_model import attention, decoder_layers, without_head
from gpu.models.windows import is_window_mask, window_mask, window_of
from grpo.planning.architecture import TokenMixing

_IMPLEMENTATION = "grpoflow_trial"
_SCORE_OPTIONS = ("softcap", "s_aux")
# The mask says the same as `sliding_window`. The others say nothing about the result.
_IDLE_OPTIONS = ("sliding_window", "scaling", "dropout", "position_ids", "use_cache", "return_dict", "logits_to_keep")


@dataclass
class _Trial:
    windows: set[int | None] = field(default_factory=set)
    options: set[str] = field(default_factory=set)
    """What any attention call was given, beside its tensors and mask."""
    is_replaceable: bool = True
    calls: int = 0
    is_complete: bool = False


_trial: ContextVar[_Trial] = ContextVar("trial")


def survey_mixing(config: Any) -> TokenMixing:
    config = copy.deepcopy(config)
    with torch.device("meta"):
        model = auto_class(config).from_config(config, trust_remote_code=False)
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or []
    delta_nets = len(delta_net_layers(model))
    if delta_nets != kinds.count("linear_attention"):
        return TokenMixing("it has recurrent layers other than Gated DeltaNet", is_recurrent=True)
    if others := set(kinds) - {"full_attention", "sliding_attention", "linear_attention"}:
        return TokenMixing(f"it has {', '.join(sorted(others))} layers", is_recurrent=bool(delta_nets))
    in_layers = (module for layer in decoder_layers(model) for module in layer.modules())
    if sum(isinstance(module, torch.nn.Conv1d) for module in in_layers) > delta_nets:
        return TokenMixing("it has convolutions over its tokens", is_recurrent=True)
    trial = _followed_pass(model)
    if trial.is_complete and trial.calls and trial.calls + delta_nets < len(decoder_layers(model)):
        return TokenMixing("some of its layers do not attend", is_recurrent=True)
    unknown = {name for name in trial.options - {*_SCORE_OPTIONS, *_IDLE_OPTIONS} if not name.startswith("output_")}
    is_replaceable = (
        trial.is_replaceable
        and trial.windows
        and (model.is_backend_compatible() or delta_nets)
        and getattr(text, "is_causal", True)
    )
    if unknown or not is_replaceable or getattr(text, "reorder_and_upcast_attn", False):
        return TokenMixing("its attention cannot be replaced", is_recurrent=bool(delta_nets))
    return TokenMixing(None, frozenset(trial.windows), not trial.options.isdisjoint(_SCORE_OPTIONS), bool(delta_nets))


def _followed_pass(model: Any) -> _Trial:
    """Experts and recurrent layers are passed over, since their shapes depend on values."""
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    for module in (*experts, *delta_net_layers(model)):
        module.forward = lambda hidden_states, *_, **__: hidden_states
    token = _trial.set(trial := _Trial())
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad(), attention(model.eval(), _IMPLEMENTATION):
            without_head(model)(
                input_ids=torch.zeros((1, 2), dtype=torch.long, device="meta"), use_cache=False, marker=1
            )
        trial.is_complete = True
    except RuntimeError:  # Some other part needs values. The layers before it have been seen.
        pass
    except Exception:  # A model that works on its mask fails on ours, in any way.
        trial.is_replaceable = False
    finally:
        _trial.reset(token)
    return trial


def _mask(use_vmap: bool = False, **options: Any) -> torch.Tensor | None:
    """`use_vmap` marks a mask with rules of the model's own."""
    _trial.get().is_replaceable &= not use_vmap
    return window_mask(**options)


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    trial = _trial.get()
    is_ours = is_window_mask(attention_mask)
    trial.is_replaceable &= is_ours and getattr(module, "is_causal", True) and options.pop("marker", None) is not None
    trial.calls += 1
    trial.windows |= {window_of(attention_mask)} if is_ours else set()
    trial.options |= {name for name, given in options.items() if given is not None}
    return query.new_empty((*query.shape[:3], value.shape[-1])).transpose(1, 2).contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
