"""Weights that are published in FP8 or MXFP4."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config, Mxfp4Config

from checkpoints.base_model import fetch_model
from checkpoints.dequantizing import DequantizedFolder
from checkpoints.model_config import auto_class, read_config
from grpo.errors import BadInput, Damaged
from tests.support.families import save_family
from tests.support.parts import plain_model

# Its last block is smaller than the others. transformers takes all to be of one size.
RAGGED = "kv_a_proj_with_mqa.weight"


@pytest.mark.parametrize(
    ("family", "kind"),
    [("deepseek-v3", FineGrainedFP8Config), ("mistral3", FineGrainedFP8Config), ("gpt-oss", Mxfp4Config)],
)
def test_the_weights_are_those_that_transformers_dequantizes(family_model, family, kind):
    published = family_model(family).with_name("published")
    loader, settings = auto_class(read_config(published)), kind(dequantize=True)
    theirs = loader.from_pretrained(published, dtype=torch.float32, quantization_config=settings).state_dict()
    ours = plain_model(family_model(family)).state_dict()
    assert ours.keys() == theirs.keys()
    for name in (name for name in ours if not name.endswith(RAGGED)):
        # transformers gives experts in bfloat16.
        torch.testing.assert_close(ours[name], theirs[name].float(), atol=0, rtol=2**-8, msg=name)


def test_a_last_block_may_be_smaller(family_model):
    published, name = family_model("deepseek-v3").with_name("published"), f"model.layers.0.self_attn.{RAGGED}"
    stored, found = load_file(published / "model.safetensors"), DequantizedFolder(published).read(name)
    assert found.shape == (48, 64)
    for row, column in ((31, 0), (32, 31), (47, 63)):
        assert (
            found[row, column]
            == stored[name][row, column].float() * stored[f"{name}_scale_inv"][row // 32, column // 32]
        )


@pytest.mark.parametrize(("scales", "message"), [(None, "are missing"), (torch.ones(3, 3), "has the shape")])
def test_wrong_scales_are_named(tmp_path, scales, message):
    tensors = load_file(file := save_family("deepseek-v3", tmp_path) / "model.safetensors")
    tensors[name := "model.layers.0.mlp.up_proj.weight_scale_inv"] = scales
    save_file({key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}, file)
    with pytest.raises(Damaged, match=f"{name},? {message}"):
        DequantizedFolder(tmp_path)


def test_another_quantization_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": {"quant_method": "awq"}})
    )
    with pytest.raises(BadInput, match="quantized with awq, and only FP8 and MXFP4"):
        fetch_model(str(tmp_path))
