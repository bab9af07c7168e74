"""Models and data sets from the Hub, from mirrors of it, and from the cache."""

import json
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.utils import _http

from checkpoints.base_model import fetch_model
from checkpoints.model_files import companion_files
from checkpoints.safetensors_index import INDEX, SINGLE_FILE
from grpo.data.sources import locate
from grpo.errors import BadInput, Unavailable
from tests.support.needs import REPOSITORY

NAME, DATA = "team/model", "datasets/team/sums"
TEMPLATE = "chat_template.jinja"
COMPANIONS = dict.fromkeys(
    ("tokenizer.json", "tokenizer_config.json", TEMPLATE, "additional_chat_templates/tool_use.jinja", "LICENSE"), b"{}"
) | {"config.json": b'{"model_type": "llama"}'}
SHARDS = {"first.safetensors": b"1", "second.safetensors": b"2"}
SHARDED = SHARDS | {INDEX: json.dumps({"weight_map": {name[0]: name for name in SHARDS}}).encode()}


@pytest.fixture
def hub(hub, monkeypatch):
    # The client's own retries would wait for 23 seconds.
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda _: None))
    hub.files[NAME] = COMPANIONS | SHARDED | {"original/tokenizer.model": b"", "pytorch_model.bin": b""}
    hub.files[DATA] = {"train-1.jsonl": b"1", "train-2.jsonl": b"2", "test.jsonl": b"3"}
    return hub


def held(model):
    return {
        str(file.relative_to(model.folder)): file.read_bytes() for file in model.folder.rglob("*") if file.is_file()
    }


def rows(name="", revision=None):
    source = locate(f"hf://{DATA}{name}", "train", None, None, revision)
    return b"".join(file.read_bytes() for file in source.files.values()), source.commit


def lose_the_network(monkeypatch, hub, how):
    if how == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif how == "no network":
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: _raise(socket.gaierror(-3, "No name resolution")))
    else:
        hub.outages["/"] = how


def _raise(error):
    raise error


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("listing", ["right", "ahead", 404, 403, 500, "by branch only"])
def test_a_model_is_whole_whatever_the_listing_says(hub, listing, pinned):
    if listing in ("ahead", "by branch only"):  # The next commit has one file more, and one less.
        hub.ahead[NAME] = [*hub.files[NAME].keys() - {TEMPLATE}, "generation_config.json"]
    if listing == "by branch only":
        hub.outages[f"/resolve/{hub.head()}"] = 404
    if isinstance(listing, int):
        hub.outages["/api/"] = listing
    model = fetch_model(NAME, hub.head() if pinned else None)
    assert (held(model), model.commit) == (COMPANIONS | SHARDED, hub.head())


def test_a_pinned_run_with_a_filled_cache_asks_nothing_and_never_takes_another_commit(hub):
    model = fetch_model(NAME)
    hub.requests.clear()
    assert (fetch_model(NAME, model.commit), hub.requests) == (model, [])
    hub.commits += ["another", "and another"]
    (model.folder / TEMPLATE).unlink()
    with pytest.raises(BadInput, match=f"serves {TEMPLATE} of the commit {hub.head()}"):
        fetch_model(NAME, model.commit)


@pytest.mark.parametrize("name", [TEMPLATE, "tokenizer.json", "second.safetensors"])
def test_a_listed_file_that_is_not_served_is_refused_by_name_unless_no_model_needs_it(hub, name, caplog):
    hub.outages = {"/LICENSE": 404, f"/{name}": 404}
    with pytest.raises(BadInput, match=f"{name}: the Hub answered 404"):
        fetch_model(NAME)
    del hub.outages[f"/{name}"]
    assert (COMPANIONS | SHARDED).keys() - held(fetch_model(NAME)).keys() == {"LICENSE"}
    assert "LICENSE" in caplog.text


@pytest.mark.parametrize("how", ["offline", "no network", 503])
@pytest.mark.parametrize("filled_by", ["grpoflow", "snapshot_download", "patterns", "from_pretrained"])
def test_a_filled_cache_serves_without_the_hub(hub, monkeypatch, filled_by, how):
    needed = (COMPANIONS | SHARDED).keys() - {"LICENSE"}
    if filled_by == "grpoflow":
        fetch_model(NAME)
    elif filled_by == "snapshot_download":
        snapshot_download(NAME)
    elif filled_by == "patterns":
        snapshot_download(NAME, allow_patterns=[*COMPANIONS, *SHARDED])
    else:
        for name in needed - SHARDS.keys():
            hf_hub_download(NAME, name)
        snapshot_download(NAME, allow_patterns=list(SHARDS))
    expected = rows()
    lose_the_network(monkeypatch, hub, how)
    assert needed <= held(fetch_model(NAME)).keys()
    assert needed <= held(fetch_model(NAME, hub.head())).keys()
    assert rows() == rows(revision=hub.head()) == expected


@pytest.mark.parametrize("how", ["offline", "no network", 503])
@pytest.mark.parametrize("listing", [True, False])
def test_a_download_that_was_cut_off_does_not_pass_for_a_model_without_a_template(hub, monkeypatch, listing, how):
    hub.outages = {f"/{TEMPLATE}": 429} | ({} if listing else {"/api/": 404})
    with pytest.raises(Unavailable):
        fetch_model(NAME, weights=False)
    lose_the_network(monkeypatch, hub, how)
    with pytest.raises(BadInput if how == "offline" else Unavailable):
        fetch_model(NAME, weights=False)


@pytest.mark.parametrize(("how", "weights"), [(429, False), (429, True), (503, True), ("no network", False)])
def test_a_cache_that_may_lack_files_waits_for_the_hub(hub, monkeypatch, how, weights):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", *(SHARDED if weights else ())):
        hf_hub_download(NAME, name)
    lose_the_network(monkeypatch, hub, how)
    for revision in (None, hub.head()):
        with pytest.raises(Unavailable):
            fetch_model(NAME, revision)


def test_a_guess_gives_way_to_a_listing(hub):
    hub.outages = {"/api/": 404, f"/{TEMPLATE}": 403}
    assert TEMPLATE not in held(fetch_model(NAME))
    hub.outages = {"/": 429}
    with pytest.raises(Unavailable):
        fetch_model(NAME, hub.head())
    hub.outages = {}
    assert TEMPLATE in held(fetch_model(NAME, hub.head()))


def test_a_model_from_a_mirror_that_is_ahead_outlasts_its_outage(hub):
    hub.ahead[NAME] = list(hub.files[NAME])
    model = fetch_model(NAME)
    hub.outages["/"] = 503
    assert fetch_model(NAME, model.commit) == model


@pytest.mark.parametrize("listed", [["train-1.jsonl", "train-3.jsonl"], ["train-1.jsonl"], ["train-3.jsonl"]])
def test_a_pattern_waits_for_a_listing_of_its_commit(hub, listed):
    hub.ahead[DATA] = listed
    for revision in (None, hub.head()):
        with pytest.raises(Unavailable):
            rows(revision=revision)
    assert rows("/train-2.jsonl") == (b"2", hub.head())
    hub.ahead = {}
    assert rows(revision=hub.head()) == (b"12", hub.head())
    hub.ahead[DATA] = listed
    assert rows(revision=hub.head()) == (b"12", hub.head())


def test_shards_that_say_their_number_need_no_listing_of_their_commit(hub):
    hub.files[DATA] = {"train-00000-of-00002.jsonl": b"1", "train-00001-of-00002.jsonl": b"2"}
    hub.ahead[DATA] = list(hub.files[DATA])[:1]
    with pytest.raises(Unavailable, match="cannot be known"):
        rows("/train-*")
    hub.ahead[DATA] = list(hub.files[DATA])
    assert rows("/train-*") == (b"12", hub.head())


@pytest.mark.parametrize("name", ["config.json", "test.jsonl", "README.md"])
def test_a_refusal_of_the_first_file_is_shown(hub, name):
    hub.files[DATA]["README.md"], hub.outages[f"/{name}"] = b"", 403
    fetch = {"config.json": lambda: fetch_model(NAME), "test.jsonl": lambda: rows("/test.jsonl"), "README.md": rows}
    with pytest.raises(BadInput, match=f"{name}: the Hub answered 403 Out of order"):
        fetch[name]()


def test_a_403_for_a_readme_that_does_not_exist_is_no_refusal(hub):
    hub.outages["/README.md"] = 403
    assert rows() == (b"12", hub.head())


def test_a_data_set_comes_from_a_mirror_whose_listing_is_missing(hub):
    hub.outages["/api/"] = 404
    assert rows("/test.jsonl") == (b"3", hub.head())
    with pytest.raises(BadInput, match="answered 404"):
        rows()
    hub.ahead, hub.outages = {}, {"train-2": 404}
    with pytest.raises(BadInput, match=r"train-2\.jsonl: the Hub answered 404"):
        rows()


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("part", ["/", "second.safetensors", "train-2"])
def test_a_busy_hub_is_worth_a_retry(hub, part, status):
    hub.outages[part] = status
    for fetch in {"/": [rows, lambda: fetch_model(NAME)], "train-2": [rows]}.get(part, [lambda: fetch_model(NAME)]):
        with pytest.raises(Unavailable, match=f"answered {status}"):
            fetch()
    hub.outages.clear()
    assert (companion_files(fetch_model(NAME).folder).keys(), rows()[0]) == (COMPANIONS.keys(), b"12")


def test_what_no_retry_mends_is_bad_input(hub, monkeypatch):
    hub.files["team/old"] = COMPANIONS | {"pytorch_model.bin": b""}
    for name, message in (("team/old", f"neither {SINGLE_FILE}"), ("team/absent", "no config"), ("a/b/c", "Repo id")):
        with pytest.raises(BadInput, match=message):
            fetch_model(name)
    lose_the_network(monkeypatch, hub, "no network")
    with pytest.raises(BadInput, match=r"is no folder here.*No name resolution"):
        fetch_model("models/mistyped")


THROUGH_XET = """
import sys
from checkpoints.base_model import fetch_model
from checkpoints.publishing.destinations import destination
from checkpoints.publishing.ownership import Claim

place = destination("hf://team/model", Claim("", replaces=True), private=True)
export = lambda folder: (folder / "model.safetensors").write_bytes(b"new weights")
for line in sys.stdin:
    for transfer in (lambda: fetch_model("team/model"), lambda: place.deliver(export, 1)):
        try:
            print("Success:", transfer(), flush=True)
        except Exception as error:
            print(type(error).__name__, error, flush=True)
"""


def test_a_refusal_by_xet_is_final_and_its_outage_is_not(hub):
    """In a process of its own, as Xet's client reads its settings once, and does not survive a fork."""
    hub.has_xet, hub.files[NAME] = True, COMPANIONS | {SINGLE_FILE: b"weights"}
    env = hub.env | {"HF_HUB_DISABLE_XET": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_XET_TELEMETRY_ENABLED": "0"}
    env |= {"HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", THROUGH_XET], env=env, cwd=REPOSITORY, **pipes) as client:
        for status, kind in ((403, "BadInput"), (429, "Unavailable"), (503, "Unavailable")):
            hub.outages["/xet/"] = status
            print(file=client.stdin, flush=True)
            for report in (client.stdout.readline(), client.stdout.readline()):
                assert report.startswith(kind), report
                assert f"answered {status}" in report
