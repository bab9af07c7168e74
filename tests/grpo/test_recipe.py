import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.config.recipe_files import built_in_recipes, dump_recipe, load_recipe
from grpo.errors import BadInput

MINIMAL = "model: {name: some/model}\ndata: {train: train.jsonl}\nrewards: [math]\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "mine.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_recipe("mine.yaml", overrides, workdir=tmp_path)

    return load


@pytest.mark.parametrize("name", built_in_recipes())
def test_built_in_recipes_load_and_survive_being_written_out(load, tmp_path, name):
    recipe = load_recipe(name, workdir=tmp_path)
    assert recipe.output == str(tmp_path / "runs" / name)
    assert load(dump_recipe(recipe.model_dump())) == recipe


def test_scientific_notation_is_a_number(load):
    assert load(MINIMAL + "optimizer: {lr: 1e-6}").optimizer.lr == 1e-6
    assert load(MINIMAL, "optimizer.lr=3E-5").optimizer.lr == 3e-5


def test_paths_start_at_the_file_that_names_them_and_overrides_at_the_working_folder(load, tmp_path):
    (tmp_path / "base" / "weights").mkdir(parents=True)
    (tmp_path / "base" / "base.yaml").write_text(
        "extends: quickstart\nmodel: {name: weights}\ndata: {train: a.jsonl}\n"
        "rewards: ['r.py:good', {name: 'r.py:fine'}]"
    )
    recipe = load(
        "extends: base/base.yaml\nrollout: {group: 5}", "data.eval=b.jsonl", "output=2026", "rollout={prompts: 3}"
    )
    assert (recipe.model.name, recipe.data.train) == (f"{tmp_path}/base/weights", f"{tmp_path}/base/a.jsonl")
    assert [reward.name for reward in recipe.rewards] == [f"{tmp_path}/base/r.py:good", f"{tmp_path}/base/r.py:fine"]
    assert (recipe.data.eval, recipe.output) == (f"{tmp_path}/b.jsonl", f"{tmp_path}/2026")
    assert (recipe.rollout.prompts, recipe.rollout.group, recipe.rollout.max_new_tokens) == (3, 5, 10)


def test_a_section_that_is_all_comments_changes_nothing(load):
    assert load(MINIMAL + "trainer:\n  # compile: false\n") == load(MINIMAL)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(load, encoding):
    assert load(MINIMAL.replace("\n", "\r\n").encode(encoding)) == load(MINIMAL)


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        (
            "optimizer: {warmup_step: 3}",
            "`optimizer.warmup_step` is not a setting. Did you mean `optimizer.warmup_steps`",
        ),
        ("rolout: {}", "Did you mean `rollout`"),
        ("lr: 1e-6", "Did you mean `optimizer.lr`"),
        ("optimizer: {learning_rate: 1}", "Did you mean `optimizer.lr`"),
        ("optimizer: {zzz: 1}", "The keys here are lr, schedule"),
        ("steps: ten", "`steps` should be a valid integer, and not 'ten'"),
        ("steps: true", "`steps` should be a valid integer"),
        ("optimizer: {lr: .nan}", "finite"),
        ("optimizer: {min_lr: 1e-7}", "needs a linear or cosine"),
        ("rollout: {group: 1}", "`rollout.group` must be 2 or more"),
        ("rollout: 8", "`rollout` is a section with the keys prompts"),
        ("trainer: {backend: deepspeed}", "should be 'fsdp'"),
        ("publish: {checkpoint: best}", "needs `data.eval`"),
        ("steps: 1\nsteps: 2", "line 5.*duplicate key"),
        ("steps: [", "not valid YAML"),
        ("steps: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("extends: mine.yaml", "circle"),
        ("extends: quickstrat", "Did you mean `quickstart`"),
    ],
)
def test_mistakes_are_named(load, addition, message):
    with pytest.raises(BadInput, match=message):
        load(MINIMAL + addition)


def test_huge_and_deep_recipes_are_refused(load):
    laughs = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
    for text, message in ((laughs, "20,000 values"), ("a: " + "[" * 500, "depth"), ("#" * 10**6, "too large")):
        with pytest.raises(BadInput, match=message):
            load(text)


@given(st.sampled_from(["steps", "rewards", "model", "data.train", "rollout.group", "x.y", ""]), st.text(max_size=20))
def test_any_override_gives_a_recipe_or_a_message(key, value):
    try:
        assert load_recipe("quickstart", [f"{key}={value}"]).steps >= 1
    except BadInput as error:
        assert str(error)
