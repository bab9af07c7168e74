from benchmarks import workload
from grpo.data.splits import load_splits
from grpo.recipe_files import load_recipe
from grpo.tokenizer import Tokenizer


def test_the_gpu_workload_has_the_stated_lengths(tmp_path, monkeypatch):
    shrunk = {"vocab_size": 3000, "hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1}
    monkeypatch.setattr(workload, "QWEN_1_5B", workload.QWEN_1_5B | shrunk)
    workload.prepare(workload.WORK["gpu"], tmp_path)
    settings = load_recipe("recipe.yaml", workdir=tmp_path).data
    problems, tokenizer = load_splits(settings).train, Tokenizer(tmp_path / "model", settings)
    assert {len(tokenizer.encode(problem)) for problem in problems} == {256}
    assert tokenizer.stop_ids == {workload.STOP}
