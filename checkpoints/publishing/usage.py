"""The example on a model card. It prompts and decodes as the run did."""

from checkpoints.store import Manifest
from grpo.data.images.references import MARK
from grpo.data.settings import Data
from grpo.data.shapes import template_variables


def usage_example(manifest: Manifest, *, adapter: bool, sees_images: bool, kind: str) -> str:
    """`kind` is the end of the name of transformers' auto class."""
    loader = "AutoProcessor" if sees_images else "AutoTokenizer"
    imports = [
        *["from jinja2 import Template"] * bool(_data_of(manifest).template),
        *["from peft import PeftModel"] * adapter,
        f"from transformers import AutoModelFor{kind}, {loader}",
    ]
    loading = [
        'model_id = "."  # This folder, or its name on the Hub.',
        f"tokenizer = {loader}.from_pretrained(model_id)",
    ]
    if adapter:
        base = manifest.model.adapts or manifest.model
        source = f"{base.name!r}, revision={base.commit!r}" if base.commit else "base_id"
        loading += ['base_id = "path/to/the/base/model"'] * (not base.commit)
        loading.append(f'base = AutoModelFor{kind}.from_pretrained({source}, dtype="float32")')
        loading.append("model = PeftModel.from_pretrained(base, model_id)")
    else:
        loading.append(f'model = AutoModelFor{kind}.from_pretrained(model_id, dtype="auto")')
    answer = [
        f"output = model.generate(**inputs, {_decoding(manifest)})",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return "\n\n".join("\n".join(part) for part in (imports, loading, _prompting(manifest, sees_images), answer))


def _data_of(manifest: Manifest) -> Data:
    """As for the first set."""
    return manifest.recipe.data.model_copy(update=manifest.recipe.sets[0].reading)


def _prompting(manifest: Manifest, sees_images: bool) -> list[str]:
    data = _data_of(manifest)
    system = manifest.system_prompt or data.system_prompt
    lines = ['prompt = "Your question."']
    if data.template:
        columns = {name: f"Your {name}." for name in template_variables(data.template) if name != "prompt"}
        lines.append(f"template = Template({data.template!r}, keep_trailing_newline=True)")
        lines.append(f"prompt = template.render({f'{columns!r}, ' * bool(columns)}prompt=prompt)")
    if not manifest.uses_chat_template:
        text = f"{system + chr(10) * 2!r} + prompt" if system else "prompt"
        return [*lines, f'inputs = tokenizer({text}, return_tensors="pt", return_token_type_ids=False)']
    if sees_images:
        lines.append(f'parts = [{{"type": "text", "text": prompt.replace({MARK!r}, "")}}]')
        lines.append('# parts.insert(0, {"type": "image", "path": "image.png"})')
    content = [{"type": "text", "text": system}] if sees_images else system
    messages = [f'{{"role": "system", "content": {content!r}}}'] * bool(system)
    messages.append(f'{{"role": "user", "content": {"parts" if sees_images else "prompt"}}}')
    options = 'add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"'
    options += f", **{data.chat_template_args!r}" * bool(data.chat_template_args)
    return [
        *lines,
        "messages = [",
        *(f"    {message}," for message in messages),
        "]",
        f"inputs = tokenizer.apply_chat_template(\n    messages, {options}\n)",
    ]


def _decoding(manifest: Manifest) -> str:
    recipe = manifest.recipe
    settings = recipe.evaluate if recipe.data.has_eval else recipe.rollout
    options: dict[str, object] = {"max_new_tokens": settings.max_new_tokens or recipe.rollout.max_new_tokens}
    options["do_sample"] = bool(settings.temperature)
    if settings.temperature:
        options |= {"temperature": settings.temperature, "top_p": settings.top_p, "top_k": settings.top_k or 0}
    if manifest.stop_ids:
        options["eos_token_id"] = manifest.stop_ids
    return ", ".join(f"{name}={value}" for name, value in options.items())
