"""Compare gptcli with other ways to learn a classifier from few labelled rows.

    pip install setfit  # optional: brings sentence-transformers, and without them their rows are left out
    python benchmarks/few_labels.py --data data/few-labels --size 400

Each folder in --data is a set, with `text` and `label` in train.csv and test.csv. Every tool trains on the same first
rows of train.csv and labels the same rows of test.csv. Its time is that of a fresh process, from the imports to the
last prediction, with the models already downloaded. Scores are added to a JSON file, and those that it holds are not
measured again, so a stopped comparison carries on.
"""

import argparse
import csv
import importlib.util
import json
import math
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from gptcli import __version__
from gptcli.system.files import read_json, write_json

Rows = list[dict[str, str]]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
BATCH_SIZE = 16
MAX_TOKENS = 128


def tf_idf(texts: list[str], labels: list[int], unseen: list[str], device: str) -> list[int]:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    model = make_pipeline(words, LogisticRegression(C=100, max_iter=1000))
    return model.fit(texts, labels).predict(unseen).tolist()


def embeddings(texts: list[str], labels: list[int], unseen: list[str], device: str, name: str = MINILM) -> list[int]:
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression

    encoder = SentenceTransformer(name, device=device)
    model = LogisticRegression(C=10, max_iter=1000).fit(encoder.encode(texts), labels)
    return model.predict(encoder.encode(unseen)).tolist()


def setfit(texts: list[str], labels: list[int], unseen: list[str], device: str) -> list[int]:
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(MINILM, device=device)
    # Its default, every pair of rows, takes hours on a CPU. 400 steps keep it near the other tools' time.
    pairs = min(400 * BATCH_SIZE, len(texts) ** 2)
    arguments = TrainingArguments(
        batch_size=BATCH_SIZE, max_steps=math.ceil(pairs / BATCH_SIZE), save_strategy="no", report_to="none"
    )
    Trainer(model, arguments, train_dataset=Dataset.from_dict({"text": texts, "label": labels})).train()
    return model.predict(unseen).tolist()


def distilbert(texts: list[str], labels: list[int], unseen: list[str], device: str) -> list[int]:
    import transformers as hf

    hf.set_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(DISTILBERT)
    model = hf.AutoModelForSequenceClassification.from_pretrained(DISTILBERT, num_labels=max(labels) + 1)

    def encode(text: str) -> dict[str, Any]:
        return dict(tokenizer(text, truncation=True, max_length=MAX_TOKENS))

    arguments = hf.TrainingArguments(
        num_train_epochs=5,
        learning_rate=1e-4,
        warmup_steps=0.1,  # a share of the run
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        use_cpu=device == "cpu",
        save_strategy="no",
        report_to="none",
    )
    examples = [encode(text) | {"label": label} for text, label in zip(texts, labels, strict=True)]
    trainer = hf.Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
    trainer.train()
    return trainer.predict([encode(text) for text in unseen]).predictions.argmax(1).tolist()


PEERS = {"tf-idf": tf_idf, "embeddings": embeddings, "setfit": setfit, "distilbert": distilbert}
PEERS["mpnet"] = partial(embeddings, name=MPNET)
PACKAGES = {"embeddings": "sentence_transformers", "mpnet": "sentence_transformers", "setfit": "setfit"}
TITLES = {
    "gptcli": "gptcli",
    "paper": "gptcli with `--method paper`",
    "no-labels": "gptcli with no labelled rows",
    "tf-idf": "TF-IDF of words, logistic regression",
    "embeddings": "all-MiniLM-L6-v2, logistic regression",
    "mpnet": "all-mpnet-base-v2, logistic regression",
    "setfit": "SetFit on all-MiniLM-L6-v2, up to 400 steps",
    "distilbert": "DistilBERT, 5 epochs",
}


def read_rows(path: Path) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def first_rows(rows: Rows, size: str) -> Rows:
    """Return the first 400 rows for the size "400", and the first 8 of each class for "8-each"."""
    count = int(size.removesuffix("-each"))
    if not size.endswith("-each"):
        return rows[:count]
    seen: Counter[str] = Counter()
    kept = []
    for row in rows:
        seen[row["label"]] += 1
        if seen[row["label"]] <= count:
            kept.append(row)
    return kept


def run_peer(tool: str, device: str) -> None:
    """Train on train.csv in the working folder, and write predictions.csv for test.csv, as gptcli does."""
    train, test = read_rows(Path("train.csv")), read_rows(Path("test.csv"))
    names = sorted({row["label"] for row in train})
    labels = [names.index(row["label"]) for row in train]
    predictions = PEERS[tool]([row["text"] for row in train], labels, [row["text"] for row in test], device)
    write_rows(Path("predictions.csv"), [{"prediction": names[number]} for number in predictions])


def command(tool: str, names: list[str], options: argparse.Namespace) -> list[str]:
    if tool in PEERS:
        return [sys.executable, str(Path(__file__).resolve()), "--peer", tool, "--device", options.device]
    gptcli = [sys.executable, "-m", "gptcli"]
    running = ["--device", options.device, "--precision", "fp32"]  # as the peers compute
    if tool == "no-labels":
        labels = ["--labels", ",".join(names)]
        return [*gptcli, "predict", options.language_model, "test.csv", *labels, "--out", "predictions.csv", *running]
    # With --dev, gptcli holds out no training rows. Its defaults choose nothing by the dev score.
    method = ["--method", "paper"] if tool == "paper" else []
    return [
        *gptcli,
        "finetune",
        "--train",
        "train.csv",
        "--dev",
        "test.csv",
        "--out",
        "run",
        *method,
        *running,
        "--json",
    ]


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(tool: str, data: Path, options: argparse.Namespace) -> dict[str, Any]:
    all_rows = read_rows(data / "train.csv")
    train, test = first_rows(all_rows, options.size), read_rows(data / "test.csv")[: options.test_rows]
    names = sorted({row["label"] for row in all_rows})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_rows(folder / "train.csv", train)
        # A class that training never saw is wrong for every tool, so its rows count without being shown to any.
        known = set(names) if tool == "no-labels" else {row["label"] for row in train}
        shown = [row for row in test if row["label"] in known]
        write_rows(folder / "test.csv", shown)
        cpu_before, start = children_cpu_seconds(), time.perf_counter()
        done = subprocess.run(command(tool, names, options), cwd=folder, capture_output=True, text=True)
        score = {"seconds": time.perf_counter() - start, "cpu_seconds": children_cpu_seconds() - cpu_before}
        if done.returncode:
            sys.exit(f"{tool} failed on {data.name}:\n{done.stderr}")
        if tool in ("gptcli", "paper"):
            result = json.loads(done.stdout)
            # gptcli does not score a test row that is also a training row but for case or punctuation.
            right = result["metrics"]["accuracy"] * len(shown)
            score |= {key: result[key] for key in ("overlap", "blends_ngrams")}
            score["baseline"] = 100 * result["bag_of_words"]["accuracy"] * len(shown) / len(test)
            score["confidence_bins"] = result["confidence_bins"]
        else:
            answers = zip(read_rows(folder / "predictions.csv"), shown, strict=True)
            right = sum(answer["prediction"] == row["label"] for answer, row in answers)
    return {"accuracy": 100 * right / len(test), "test_rows": len(test)} | score


def table(scores: dict[str, dict[str, Any]], device: str) -> dict[str, Any]:
    """Return the rows that docs/make_results.py prints. A tool has means only once it has every set."""
    sets = sorted({name for by_set in scores.values() for name in by_set})
    clock, time_title = ("cpu_seconds", "Core-seconds each") if device == "cpu" else ("seconds", "Seconds each")
    rows = []
    for tool, title in TITLES.items():
        if by_set := scores.get(tool):
            row = {"Tool": title} | {name: by_set.get(name, {}).get("accuracy") for name in sets}
            if len(by_set) == len(sets):
                row["Mean"] = mean(score["accuracy"] for score in by_set.values())
                row[time_title] = mean(score[clock] for score in by_set.values())
            rows.append(row)
    baselines = {name: score.get("baseline") for name, score in scores.get("gptcli", {}).items()}
    if len(baselines) == len(sets) and all(baselines.values()):
        rows.append({"Tool": "gptcli's TF-IDF baseline"} | baselines | {"Mean": mean(baselines.values())})
    accuracies = [*sets, "Mean"]
    formats = dict.fromkeys(accuracies, "{:.1f}") | {time_title: "{:.0f}"}
    return {"formats": formats, "bold_highest": accuracies, "rows": rows}


def compare(options: argparse.Namespace) -> None:
    from gptcli.system.hardware import Hardware

    out = options.out or Path(__file__).parent / "results" / f"few-labels-{options.size}.json"
    hardware = Hardware(options.device, "fp32").describe()
    method = {"size": options.size, "test_rows": options.test_rows}
    stored = read_json(out) if out.exists() else method | {"scores": {}}
    if changed := [key for key in method if stored.get(key) != method[key]]:
        sys.exit(f"{out} was measured with another {changed[0]}. Delete it, or name another file with --out.")
    folders = sorted(file.parent for file in options.data.glob("*/train.csv"))
    folders = [folder for folder in folders if not options.sets or folder.name in options.sets]
    if not folders:
        sys.exit(f"{options.data} holds no such folder with a train.csv. Name the sets' parent with --data.")
    scores = stored["scores"]
    for folder in folders:
        for tool in options.tools:
            if folder.name in scores.get(tool, {}) and not options.again:
                continue
            if tool in PACKAGES and not importlib.util.find_spec(PACKAGES[tool]):
                print(f"{tool} is left out: pip install {PACKAGES[tool]}", file=sys.stderr)
                continue
            score = measure(tool, folder, options)
            print(f"{folder.name}, {tool}: {score['accuracy']:.1f} in {score['seconds']:.0f} s", flush=True)
            scores.setdefault(tool, {})[folder.name] = score | {"hardware": hardware, "published_with": __version__}
            write_json(out, stored | table(scores, options.device) | {"scores": scores})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("data/few-labels"))
    parser.add_argument("--size", default="400", help="training rows: 400, 2000, or 8-each for 8 of each class")
    parser.add_argument("--test-rows", type=int, default=400)
    parser.add_argument("--sets", nargs="+", help="default: all")
    parser.add_argument("--tools", nargs="+", choices=list(TITLES), default=["gptcli", *PEERS])
    parser.add_argument("--again", action="store_true", help="replace the stored scores of these tools")
    parser.add_argument("--language-model", default="HuggingFaceTB/SmolLM2-135M", help="for the tool no-labels")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--out", type=Path, help="default: benchmarks/results/few-labels-SIZE.json")
    parser.add_argument("--peer", choices=list(PEERS), help=argparse.SUPPRESS)  # the process that is timed
    options = parser.parse_args()
    if options.peer:
        run_peer(options.peer, options.device)
    else:
        compare(options)


if __name__ == "__main__":
    main()
