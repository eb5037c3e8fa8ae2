"""Check that transformers.js and Transformers 4 read gptcli's exports as gptcli does.

    npm install --prefix js @huggingface/transformers
    pip install --target old --no-deps transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.0
    python benchmarks/interop.py --js js --old old --texts test.csv MODEL [MODEL ...]

Each MODEL, a language model or a classifier of single texts, is exported. Both programs tokenize the texts with the
export, and Transformers 4 also runs it. The script prints how many texts agree with gptcli, and fails unless all do.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from gptcli import api
from gptcli.data.tasks.labels import clean_text
from gptcli.runs.models import find_model

AWKWARD = [
    "A list:\n\n1. One\n\n2. Two",
    "Runs  of   spaces,\n    and an indent.",
    "  Outer spaces. \r\n",
    "cafe\u0301 東京 🙂",
]
JS = """
import { readFileSync } from "node:fs";
import { AutoTokenizer, env } from "@huggingface/transformers";
env.allowRemoteModels = false;
const { folder, texts } = JSON.parse(readFileSync(0, "utf8"));
const tokenizer = await AutoTokenizer.from_pretrained(folder);
console.log(JSON.stringify({ ids: texts.map((text) => tokenizer.encode(text)) }));
"""
VERSION_4 = """
import json, sys, torch, transformers as hf
job = json.load(sys.stdin)
assert hf.__version__.startswith("4."), hf.__version__
kind = hf.AutoModelForSequenceClassification if job["is_classifier"] else hf.AutoModelForCausalLM
model = kind.from_pretrained(job["folder"])
ids = hf.AutoTokenizer.from_pretrained(job["folder"])(job["texts"]).input_ids
with torch.no_grad():
    best = [model(torch.tensor([row])).logits.flatten(0, -2)[-1].softmax(-1).max(-1) for row in ids]
print(json.dumps({"ids": ids, "best": [(int(index), float(p)) for p, index in best], "version": hf.__version__}))
"""


def ask(command: list[str], job: dict[str, Any], **options: Any) -> dict[str, Any]:
    answer = subprocess.run(command, input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=True, **options)
    return json.loads(answer.stdout)


@torch.no_grad()
def check(name: str, texts: list[str], js: Path, old: Path) -> dict[str, Any]:
    stored = find_model(name)
    tokenizer, is_classifier = stored.tokenizer, stored.config.task_format is not None
    if is_classifier:
        opening, _, closing = tokenizer.template
        model, ids = (
            stored.task_model(),
            [[*opening, *row, *closing] for row in tokenizer.encode(list(map(clean_text, texts)))],
        )
    else:
        model, ids = stored.language_model(), [[*tokenizer.text_opening, *row] for row in tokenizer.encode(texts)]
    best = [model(torch.tensor([row])).logits.flatten(0, -2)[-1].softmax(-1).max(-1) for row in ids]
    with tempfile.TemporaryDirectory() as folder:
        architecture = api.export(name, folder).architecture
        job = {"folder": folder, "texts": texts, "is_classifier": is_classifier}
        in_js = ask(["node", "--input-type=module", "--eval", JS], job, cwd=js)
        in_4 = ask([sys.executable, "-c", VERSION_4], job, env=os.environ | {"PYTHONPATH": str(old.resolve())})
    pairs = list(zip(best, in_4["best"], strict=True))
    return {
        "model": Path(name).name if Path(name).exists() else name,
        "architecture": architecture,
        "texts": len(texts),
        "transformers_js": json.loads((js / "node_modules/@huggingface/transformers/package.json").read_text())[
            "version"
        ],
        "transformers": in_4["version"],
        "same_ids_in_js": sum(a == b for a, b in zip(ids, in_js["ids"], strict=True)),
        "same_ids_in_version_4": sum(a == b for a, b in zip(ids, in_4["ids"], strict=True)),
        "same_predictions_in_version_4": sum(int(ours.indices) == index for ours, (index, _) in pairs),
        "largest_probability_error": max(abs(float(ours.values) - p) for ours, (_, p) in pairs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--js", type=Path, required=True, help="The folder in which npm installed transformers.js.")
    parser.add_argument("--old", type=Path, required=True, help="The folder in which pip installed Transformers 4.")
    parser.add_argument("--texts", type=Path, required=True, help="A CSV file with a column named text.")
    parser.add_argument(
        "--count", type=int, default=26, help="How many of its rows to use, besides four awkward texts."
    )
    given = parser.parse_args()
    with given.texts.open(encoding="utf-8", newline="") as file:
        texts = AWKWARD + [row["text"] for row in csv.DictReader(file)][: given.count]
    results = [check(name, texts, given.js, given.old) for name in given.models]
    print(json.dumps(results, indent=2))
    counts = [count for result in results for key, count in result.items() if key.startswith("same_")]
    sys.exit(min(counts) < len(texts) or max(result["largest_probability_error"] for result in results) > 0.01)


if __name__ == "__main__":
    main()
