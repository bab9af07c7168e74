import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from flows.cli import main
from tests.support.inline_cluster import probe_inline


@pytest.fixture
def check(project, monkeypatch, capsys):
    probe_inline(monkeypatch)
    monkeypatch.chdir(project.path)

    def check(*overrides, status):
        capsys.readouterr()
        assert main(["check", "recipe.yaml", *overrides]) == status
        return "".join(capsys.readouterr())

    return check


def test_check_prints_the_plan_and_writes_nothing(project, check):
    shown = check("data.max_prompt_tokens=500", status=0)
    assert all(
        text in shown
        for text in ("3 prompts x 4 = 12 completions", "2.4 epochs", "as trees", "Disk space", "<s>user: Say")
    )
    assert all(text in shown for text in ("row 1, reply 'I do not know.': 1.25", "1 update(s)", "fits in 24 GB"))
    assert not project.folder.path.exists()


def test_check_tries_the_rewards(project, check):
    project.write_reward("def letters(completion, n): return n / 0")
    assert "train.jsonl, row 1, the reward `letters` raised ZeroDivisionError" in check(status=2)


def test_check_says_when_trees_are_not_possible_and_when_prompts_are_skipped(project, check, tiny):
    project.write_rows("train.jsonl", [{"prompt": "short"}, {"prompt": "long " * 900}])
    shown = check(f"model.name={tiny('chunked')}", status=0)
    assert "plain sequences, not trees, as it has chunked_attention layers" in shown
    assert "Skipping 1 prompt(s) of more than 2,040 tokens, the first in" in shown


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stepz=3", "Did you mean `steps`"),
        ("steps", "no override"),
        ("data.train=absent.jsonl", "absent.jsonl cannot be read"),
        ("data.train=recipe.yaml", "is no data file"),
        ("model.name=./absent", "there is no folder"),
        ("model.name=.", "no readable config.json"),
        ("rewards=[maths]", "Did you mean `math`"),
        ("rewards=[exact]", "needs `answer`"),
        ("rollout.max_new_tokens=5000", "context of 2048"),
        ("data.max_prompt_tokens=3", "every prompt is longer"),
        ("output=.", "holds files, and is no run folder"),
        ("output=recipe.yaml/run", "not a folder that can be written to"),
        ("publish.to=run/more", "overlaps with the run folder"),
        ("branch_from=.", "is no checkpoint"),
    ],
)
def test_bad_input_gets_a_short_message(check, override, message):
    shown = check(override, status=2)
    assert message in shown
    assert len(shown.splitlines()) == 1


def test_a_model_that_lacks_a_tensor_or_its_tokenizer_is_refused(project, check, tiny):
    folder = shutil.copytree(tiny(), project.path / "model")
    for file in folder.glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in check("model.name=model", status=2)
    tensors = load_file(tiny() / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert "missing tensors that LlamaForCausalLM needs: model.norm.weight" in check("model.name=model", status=2)


@pytest.mark.parametrize("command", [["status"], ["samples"], ["verify"], ["publish", "--to", "out"]])
def test_a_path_that_is_not_there_is_bad_input(tmp_path, capsys, command):
    assert main([*command, str(tmp_path / "absent")]) == 2
    assert "absent" in capsys.readouterr().err


@pytest.mark.slow
def test_samples_shows_model_output_as_text_and_verify_names_a_flipped_byte(project, inline, capsys):
    project.write_rows("train.jsonl", [{"prompt": "\x1b[2J[red]wipe"}])
    project.flow()
    capsys.readouterr()
    assert main(["samples", str(project.folder.path), "--step", "2"]) == 0
    assert r"\x1b[2J[red]wipe" in capsys.readouterr().out
    content = bytearray(project.weights())
    content[-2] ^= 1
    (project.folder.model / "model.safetensors").write_bytes(content)
    assert main(["verify", str(project.folder.path)]) == 1
    assert "model.safetensors has changed" in capsys.readouterr().err


def test_the_command_line_and_the_flows_import_no_heavy_library():
    code = (
        "import sys, flows.cli\n"
        "assert 'prefect' not in sys.modules\n"
        "import flows.commands.run, flows.training, flows.publication\n"
        "print(*{'torch', 'vllm', 'ray', 'transformers'} & sys.modules.keys(), end='')"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout == b""
