import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
import transformers as hf

from gptcli.runs.models import find_model
from tests.support import (
    MICRO,
    error_of,
    read_lines,
    run,
    run_python,
    sets,
    task_rows,
    weights_of,
    write_rows,
    write_task,
)

ODD_TEXTS = [
    "  the cat is kind. ",
    "<|extract|> the dog<|delimiter|>",
    "the mill is grim. " * 30,
    "the song is fine. " * 21,
]


@pytest.fixture(params=["post", "pre"])
def model(request, corpus):
    run("pretrain", corpus, *MICRO, *sets(norm=request.param), "--steps", 20, "--out", "model")
    return "model"


def test_an_export_gives_the_same_logits_in_stock_classes_and_comes_back_unchanged(model):
    run("export", model, "--out", "stock")
    ours, theirs = find_model(model), hf.AutoModelForCausalLM.from_pretrained("stock")
    assert type(theirs).__name__ == {"post": "OpenAIGPTLMHeadModel", "pre": "GPT2LMHeadModel"}[ours.config.norm]
    ids = hf.AutoTokenizer.from_pretrained("stock")("The cat's kind.\n", return_tensors="pt").input_ids
    assert (
        ids.tolist()
        == ours.tokenizer.encode(["The cat's kind.\n"])
        == find_model("stock").tokenizer.encode(["The cat's kind.\n"])
    )
    torch.testing.assert_close(theirs(ids).logits, ours.language_model()(ids).logits, atol=1e-5, rtol=0)
    torch.testing.assert_close(find_model("stock").weights(), ours.weights(), atol=0, rtol=0)
    assert hf.pipeline("text-generation", model="stock")("the", do_sample=False)[0]["generated_text"] != "the"
    assert "--overwrite" in error_of("export", model, "--out", "stock")


@pytest.mark.parametrize("kind", ["classification", "entailment"])
def test_the_stock_pipeline_gives_predicts_answers_on_raw_text(model, kind):
    run("finetune", "--train", write_task("task.csv", kind, 60), "--model", model, "--steps", 5, "--out", "run")
    run("export", "run", "--out", "stock")
    columns = list(task_rows(kind, 1)[0])[:-1]
    rows = [dict(zip(columns, (first, second), strict=False)) for first in ODD_TEXTS for second in ODD_TEXTS]
    run("predict", "run", write_rows("new.csv", rows), "--out", "out.jsonl", "--precision", "fp32")
    inputs = [
        {"text": row["premise"], "text_pair": row["hypothesis"]} if kind == "entailment" else row["text"]
        for row in rows
    ]
    assert "truncation=True" in Path("stock/README.md").read_text()
    answers = hf.pipeline("text-classification", model="stock")(inputs, truncation=True, batch_size=3)
    for ours, theirs in zip(read_lines("out.jsonl"), answers, strict=True):
        assert (theirs["label"], theirs["score"]) == (ours["prediction"], pytest.approx(ours["confidence"], abs=1e-5))


def test_an_export_loads_without_gptcli(classifier):
    run("export", classifier, "--out", "stock")
    code = (
        "import sys; sys.modules['gptcli'] = None; from transformers import pipeline;"
        "print(pipeline('text-classification', model='stock')('the dog is good. the cat is kind.')[0]['label'])"
    )
    assert run_python("-c", code).stdout == "Good\n"


@pytest.mark.parametrize("kind", ["similarity", "multiple-choice", "regression"])
def test_a_head_with_no_stock_equivalent_says_so(pretrained, kind):
    run("finetune", "--train", write_task("task.csv", kind, 40), "--model", pretrained, "--steps", 1)
    assert "which Transformers lacks" in error_of("export", "runs/task", "--out", "stock")
    assert "OpenAIGPTLMHeadModel" in run("export", "runs/task", "--out", "stock", "--language-model").stdout


class StandInHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer({})

    def do_GET(self):
        if "/tree/" in self.path:
            return self.answer([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.server.files])
        siblings = [{"rfilename": name} for name in self.server.files]
        return self.answer({"id": "someone/model", "private": not self.server.is_public, "siblings": siblings})

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        address = f"http://127.0.0.1:{server.server_port}/someone/model"
        if self.path.endswith("/repos/create"):
            server.created = json.loads(body)
        elif "/preupload/" in self.path:
            return self.answer(
                {"files": [f | {"uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]]}
            )
        elif "/commit/" in self.path:
            for entry in map(json.loads, body.splitlines()):
                if entry["key"] == "file":
                    server.files[entry["value"]["path"]] = base64.b64decode(entry["value"]["content"])
                elif entry["key"] == "deletedFile":
                    del server.files[entry["value"]["path"]]
        return self.answer({"url": address, "commitUrl": f"{address}/commit/{'0' * 40}", "commitOid": "0" * 40})

    def answer(self, value):
        self.send_response(200)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(json.dumps(value).encode())


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), StandInHub) as server:
        server.is_public, server.files = False, {}
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "stand-in")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_push_to_hub_uploads_the_export_and_its_card_and_nothing_else(pretrained, hub):
    Path("stock").mkdir()
    Path("stock/private.txt").write_text("mine")
    assert "Uploaded to" in run("export", pretrained, "--out", "stock", "--push-to-hub", "someone/model").stdout
    assert hub.created.get("private") or hub.created.get("visibility") == "private"
    assert set(hub.files) == {path.name for path in Path("stock").iterdir()} - {"private.txt"}
    assert hub.files["model.safetensors"] == weights_of("stock") and b"someone/model" in hub.files["README.md"]


def test_a_repository_is_replaced_only_with_overwrite_and_then_keeps_no_stale_model_file(pretrained, hub):
    stale = ["adapter_config.json", "pytorch_model.bin", "special_tokens_map.json", "gptcli.json", "onnx/model.onnx"]
    before = dict.fromkeys([".gitattributes", "README.md", "LICENSE", "old/config.json", *stale], b"mine")
    hub.files = dict(before)
    command = ["export", pretrained, "--out", "stock", "--push-to-hub", "someone/model"]
    assert "already has README.md" in error_of(*command) and hub.files == before and not Path("stock").exists()
    run(*command, "--overwrite")
    exported = {path.name: path.read_bytes() for path in Path("stock").iterdir()}
    assert hub.files == exported | dict.fromkeys([".gitattributes", "LICENSE", "old/config.json"], b"mine")


def test_nothing_goes_into_a_public_repository_unless_that_is_asked_for(pretrained, hub):
    hub.is_public = True
    command = ["export", pretrained, "--out", "stock", "--overwrite", "--push-to-hub", "someone/model"]
    assert "is public" in error_of(*command) and not hub.files
    run(*command, "--public")
    assert hub.files


def test_public_says_that_a_private_repository_stays_private(pretrained, hub):
    said = run("export", pretrained, "--out", "stock", "--push-to-hub", "someone/model", "--public").stderr
    assert "is private, and stays so" in said and hub.files


def test_even_overwrite_keeps_a_readme_that_is_not_an_exports(pretrained):
    Path("README.md").write_text("mine")
    assert "README.md is not an export's" in error_of("export", pretrained, "--out", ".", "--overwrite")
    assert Path("README.md").read_text() == "mine" and not Path("config.json").exists()
