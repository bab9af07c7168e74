"""Tiny random vision-language models with their real processors, and pictures for them."""

import io
import json

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.models import BOS, COMMON, EOS, STOPS, byte_tokenizer

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *_TILES]
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
IMAGE_ID = EOS + 1
_QWEN_IDS = {
    f"{name}_token_id": IMAGE_ID + at for at, name in enumerate(("image", "video", "vision_start", "vision_end"))
}
_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.1}
_QWEN_TOWERS = {
    "qwen2_vl": {"embed_dim": 64, "hidden_size": 128},
    "qwen2_5_vl": {"hidden_size": 64, "out_hidden_size": 128, "intermediate_size": 48, "window_size": 16}
    | {"fullatt_block_indexes": [1]},
    "qwen3_vl": {"hidden_size": 64, "out_hidden_size": 128, "intermediate_size": 48, "num_position_embeddings": 16}
    | {"deepstack_visual_indexes": [0]},
}
VISION_KINDS = ["idefics3", *_QWEN_TOWERS]


def save_tiny_vision_model(kind, folder):
    config, processor = _smolvlm() if kind == "idefics3" else _qwen(kind)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # So that the image token is sampled now and then.
        ids = torch.tensor([processor.tokenizer.encode("user: Tell me all about it. " * 3)])
        usual = model.eval().base_model(input_ids=ids).last_hidden_state[0].mean(0)
        model.lm_head.weight[IMAGE_ID] = 4 * usual / usual.norm() ** 2
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS, "bos_token_id": BOS}))
    return folder


def _smolvlm():
    tower = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=COMMON | {"model_type": "llama"},
        vision_config=tower | {"image_size": 32, "patch_size": 8, "initializer_range": 0.1},
        image_token_id=IMAGE_ID,
        pad_token_id=EOS,
        scale_factor=2,
    )
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    template = _TEMPLATE.replace("IMAGE", "<image>")
    return config, transformers.Idefics3Processor(images, _tokenizer(_SMOL_TOKENS), 4, template)


def _qwen(kind):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    rope |= {"mrope_interleaved": True} if kind == "qwen3_vl" else {}
    text = COMMON | {"hidden_size": 128, "rope_parameters": rope}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=_TOWER | _QWEN_TOWERS[kind], **_QWEN_IDS
    )
    shape = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1600}}
    videos = transformers.Qwen3VLVideoProcessor if kind == "qwen3_vl" else transformers.Qwen2VLVideoProcessor
    own = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor", "qwen3_vl": "Qwen3VLProcessor"}[kind]
    return config, getattr(transformers, own)(
        image_processor=transformers.Qwen2VLImageProcessor(**shape),
        tokenizer=_tokenizer(_QWEN_TOKENS),
        video_processor=videos(**shape),
        chat_template=_TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>"),
    )


def _tokenizer(special):
    tokenizer = byte_tokenizer(chat_template=None)
    tokenizer.add_tokens(special, special_tokens=True)
    return tokenizer


def noise(seed, height=24, width=40):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()
