"""Downloads, against a stand-in for the Hub that serves files by name and has no listing."""

import hashlib
import json
import shutil
import socket
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest
import transformers as hf

from gptcli.system.hub import load_dataset
from tests.support import MICRO, error_of, run, run_json, stop_at, weights_of, write_task

GREEDY = ["the cat", "--temperature", 0, "--max-new-tokens", 9]
FIRST, SECOND = "1" * 40, "2" * 40


class FilesOnly(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = self.server.branches.get(revision, revision)
        if refusal := self.server.refusals.get(repository) or self.server.refusals.get("*"):
            self.refuse(*refusal)
            return
        if name and commit not in self.server.commits:
            self.refuse(404, "" if revision.startswith("mirror") else "RevisionNotFound")
            return
        path = Path(self.server.commits.get(commit, ""), name)
        is_there = repository == "/someone/model" and path.is_file()
        body = path.read_bytes() if is_there else b""
        self.send_response(200 if is_there else 404)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", str(len(body)))
        if is_there:
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        elif name.endswith(".txt"):  # the Hub explains its 404, and a mirror may not
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def refuse(self, status, code):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *words):
        pass


@pytest.fixture
def hub(pretrained, tmp_path, monkeypatch):
    run("export", pretrained, "--out", "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), FilesOnly) as server:
        server.commits, server.branches = {FIRST: tmp_path / "served"}, {"main": FIRST}
        server.refusals, server.asked = {}, []
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def shard():
    hf.AutoModelForCausalLM.from_pretrained("served").save_pretrained("shards", max_shard_size="100KB")
    Path("served/model.safetensors").unlink()
    shutil.copytree("shards", "served", dirs_exist_ok=True)
    return sorted(Path("served").glob("model-*.safetensors"))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_model_is_fetched_by_name_and_then_needs_no_network(hub, pretrained, is_sharded):
    assert not is_sharded or len(shard()) > 1
    expected = run_json("generate", pretrained, *GREEDY)["text"]
    assert run_json("generate", "someone/model", *GREEDY)["text"] == expected
    hub.asked.clear()
    assert run_json("generate", "someone/model", *GREEDY)["text"] == expected and not hub.asked


def test_a_download_that_lacks_a_shard_says_so_and_is_completed_later(hub):
    last = shard()[-1]
    last.rename("aside")
    assert f"lacks {last.name}" in error_of("generate", "someone/model", *GREEDY)
    Path("aside").rename(last)
    assert run_json("generate", "someone/model", *GREEDY)["tokens"] == 9


def test_a_name_that_the_hub_does_not_have_is_refused(hub):
    assert "no config.json under that name" in error_of("generate", "someone/other", "text")


def test_a_hub_without_data_sets_gets_a_short_error_with_the_way_out(hub, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    message = error_of("finetune", "--task", "cola", "--model", "served")
    assert "404" in message and "data/CoLA" in message and str(Path.cwd()) not in message


@pytest.fixture
def second_commit(hub, corpus, tmp_path):
    run("pretrain", corpus, "--model", "served", "--steps", 1, "--batch-size", 2, "--lr", 0.1, "--out", "later")
    run("export", "later", "--out", "served-later")
    hub.commits[SECOND] = tmp_path / "served-later"


def move_main_on(hub):
    """As happens when another program fetches the model again."""
    hub.branches["main"] = SECOND
    for path in hub.commits[SECOND].iterdir():
        huggingface_hub.hf_hub_download("someone/model", path.name)


def edit_json(path, change):
    values = json.loads(Path(path).read_text())
    change(values)
    Path(path).write_text(json.dumps(values))


def test_a_revision_is_a_branch_or_a_commit_and_the_run_records_which_commit(hub, second_commit, corpus):
    hub.branches["step-2"] = SECOND
    names = ["served", "later", "someone/model", "someone/model@step-2", f"someone/model@{SECOND}"]
    Path("text.txt").write_text("the cat is good.")
    first, second, *served = (run_json("eval", name, "--text", "text.txt")["metrics"]["loss"] for name in names)
    assert first != second and served == [first, second, second]
    assert 'no branch, tag or commit "mirror-3"' in error_of("generate", "someone/model@mirror-3")
    assert "Revision Not Found" in error_of("generate", "someone/model@step-3")
    run("pretrain", corpus, *MICRO, "--steps", 1, "--tokenizer", "someone/model@step-2")

    file = write_task("a.csv", "classification", 20)
    run("finetune", "--train", file, "--model", "someone/model@step-2", "--steps", 1, "--out", "run")
    assert json.loads(Path("run/run.json").read_text())["inputs"]["model_commit"] == SECOND
    run("export", "run", "--out", "stock")
    card = Path("stock/README.md").read_text()
    assert "\nbase_model: someone/model\n" in card and f"someone/model@{SECOND}" in card


@pytest.mark.parametrize("has_commit", [True, False], ids=["recorded", "as version 0.2 wrote it"])
def test_a_lora_resumes_and_loads_after_main_has_moved_on(hub, second_commit, monkeypatch, has_commit):
    file = write_task("a.csv", "classification", 20)
    command = ["finetune", "--train", file, "--model", "someone/model", "--lora", 2, "--steps", 2, "--overwrite"]
    command += ["--precision", "fp32"]  # after two steps, rounding alone can change a prediction
    result = run_json(*command, "--out", "unbroken")
    with monkeypatch.context() as patch:
        stop_at(patch, 1)
        run(*command, "--out", "stopped", status=130)
    move_main_on(hub)
    if has_commit:  # then not even the cache is needed
        shutil.rmtree(f"cache/models--someone--model/snapshots/{FIRST}")
    else:
        edit_json("unbroken/config.json", lambda config: config.pop("base_commit"))
        edit_json("stopped/run.json", lambda record: record["inputs"].pop("model_commit"))
    assert run_json("eval", "unbroken", "--precision", "fp32")["metrics"] == result["metrics"]
    assert "Resuming from step 1 " in run(*command, "--out", "stopped").stderr
    assert weights_of("stopped") == weights_of("unbroken")
    run(*command, "--out", "stopped")  # a new run takes today's main
    assert json.loads(Path("stopped/config.json").read_text())["base_commit"] == SECOND


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (401, "GatedRepo", "gated repo"),
        (403, "GatedRepo", "gated repo"),
        (401, "RepoNotFound", "Repository Not Found"),
        (404, "RepoNotFound", "Repository Not Found"),
        (407, "", "Proxy Authentication Required"),
    ],
)
def test_the_hubs_own_reason_for_a_refusal_is_passed_on(hub, status, code, said):
    hub.refusals["/someone/other"] = status, code
    assert said in error_of("generate", "someone/other")


def test_a_certificate_fault_is_named(hub, monkeypatch):
    def distrust(*arguments, **options):
        raise ssl.SSLCertVerificationError("self-signed certificate")

    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"https://127.0.0.1:{hub.server_port}")
    monkeypatch.setattr(ssl.SSLSocket, "do_handshake", distrust)
    error = error_of("generate", "someone/model")
    assert "self-signed certificate" in error


def test_a_proxys_password_is_not_shown(hub, monkeypatch):
    with socket.socket() as deaf:  # holds a port, and takes no connection
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://me:secret@127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        huggingface_hub.close_session()  # a session reads the proxy once
        try:
            error = error_of("generate", "someone/model")
        finally:
            huggingface_hub.close_session()
    assert "cannot be reached" in error and "secret" not in error


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_named_as_the_cause_and_is_not_asked_for_a_cached_task(hub, published, monkeypatch, status):
    monkeypatch.setattr("datasets.config.HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    rows = datasets.load_dataset(str(published / "hub/nyu-mll/glue"), "rte", split="train", cache_dir="built")
    Path("sets").mkdir()
    shutil.copytree("built/glue", "sets/nyu-mll___glue")  # as a download would have left it
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", str(Path("sets").resolve()))
    hub.refusals["*"] = status, ""
    hub.asked.clear()
    assert load_dataset("nyu-mll/glue", "rte", "train").to_list() == rows.to_list() and not hub.asked
    error = error_of("finetune", "--task", "cola", "--model", "served")
    assert str(status) in error and "find cache" not in error


def test_a_wait_under_a_rate_limit_is_announced(hub, monkeypatch):
    hub.refusals["*"] = 429, ""
    clock = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: hub.refusals.clear()})
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
    said = run("generate", "someone/model", *GREEDY).stderr
    assert "Warning: HTTP Error 429" in said and "Warning: Retrying in" in said
