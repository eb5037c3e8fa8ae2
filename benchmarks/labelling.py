"""Measure the steps from a half-labelled sheet to a retrained classifier, on the sets of benchmarks/few_labels.py.

    python benchmarks/labelling.py --data data/few-labels

Every step uses gptcli's defaults, through `gptcli.api`. The sets' own labels stand in for the person who labels.

- choosing: 100 rows that `review` marks in two rounds, against 100 random ones (three seeds). Each is fine-tuned on.
- checking: 5% of 400 labels are changed at random (three seeds), and `review` marks rows to check.
- retraining: a run on 400 rows lacks one class, and is continued on 20 rows of it. A set of two classes gets its new
  class from the unrelated set. The first run's `out_of_scope` is also tried on the test rows of an unrelated set.

Results are added to benchmarks/results/labelling.json. Those that it holds are not measured again.
"""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path
from statistics import mean
from typing import Any

from few_labels import Rows, read_rows, write_rows

from gptcli import __version__, api
from gptcli.system.files import read_json, write_json

SEEDS = range(3)
TEST_ROWS = 400
UNRELATED = {"banking77": "snips", "snips": "banking77", "sst2": "banking77", "trec": "snips", "tweet_emotion": "snips"}


def accuracy_from(train: Rows, test: Rows, out: Path) -> float:
    """Fine-tune and score. A test row of a class that the training rows lack counts as wrong."""
    known = {row["label"] for row in train}
    result = api.finetune(train=train, dev=[row for row in test if row["label"] in known], out=out, overwrite=True)
    return 100 * (result.metrics["accuracy"] or 0) * result.examples / (len(test) - (result.overlap or 0))


def choosing(train: Rows, test: Rows, unrelated: Path, folder: Path) -> dict[str, Any]:
    sheet, names = [row | {"label": ""} for row in train], sorted({row["label"] for row in train})
    for _ in range(2):
        write_rows(folder / "sheet.csv", sheet)
        api.review(folder / "sheet.csv", folder / "reviewed.csv", count=50, labels=names, overwrite=True)
        for number, row in enumerate(read_rows(folder / "reviewed.csv")):
            if row["review"] == "label":
                sheet[number] = train[number]
    chosen = accuracy_from([row for row in sheet if row["label"]], test, folder / "run")
    drawn = [accuracy_from(random.Random(seed).sample(train, 100), test, folder / "run") for seed in SEEDS]
    return {"chosen": chosen, "random": drawn}


def checking(train: Rows, test: Rows, unrelated: Path, folder: Path) -> dict[str, Any]:
    found, marked = [], []
    for seed in SEEDS:
        generator = random.Random(seed)
        rows = generator.sample(train, 400)
        names, wrong = sorted({row["label"] for row in rows}), set(generator.sample(range(400), 20))
        for number in sorted(wrong):
            others = [name for name in names if name != rows[number]["label"]]
            rows[number] = rows[number] | {"label": generator.choice(others)}
        write_rows(folder / "sheet.csv", rows)
        api.review(folder / "sheet.csv", folder / "reviewed.csv", overwrite=True)
        checks = {number for number, row in enumerate(read_rows(folder / "reviewed.csv")) if row["review"] == "check"}
        found.append(100 * len(checks & wrong) / len(wrong))
        marked.append(100 * len(checks) / len(rows))
    return {"found": found, "marked": marked}


def retraining(train: Rows, test: Rows, unrelated: Path, folder: Path) -> dict[str, Any]:
    source = train if len({row["label"] for row in train}) > 2 else read_rows(unrelated / "train.csv")
    new_class = Counter(row["label"] for row in source).most_common(3)[-1][0]
    old = [row for row in train if row["label"] != new_class][:400]
    known = {row["label"] for row in old}
    old_test = [row for row in test if row["label"] in known]
    others = [row | {"label": "unrelated"} for row in read_rows(unrelated / "test.csv")[:200]]

    first = api.finetune(train=old, out=folder / "first")
    before = api.evaluate(first.out, file=old_test + others)
    new = [row for row in source if row["label"] == new_class]
    second = api.finetune(train=new[:20], model=first.out, out=folder / "second")
    after, learnt = (api.evaluate(second.out, file=rows) for rows in (old_test, new[20:70]))
    scores = {"caught": before.out_of_scope_recall, "false_alarms": before.out_of_scope_false_alarms}
    scores |= {"before": before.metrics["accuracy"], "after": after.metrics["accuracy"]}
    return {key: 100 * (value or 0) for key, value in (scores | {"new_class": learnt.metrics["accuracy"]}).items()}


STEPS = {"choosing": choosing, "checking": checking, "retraining": retraining}
TITLES = {
    "chosen": "Accuracy from 100 chosen rows",
    "random": "Accuracy from 100 random rows",
    "found": "Wrong labels that `check` finds",
    "marked": "Rows that it marks",
    "caught": "Unrelated texts flagged as out of scope",
    "false_alarms": "In-scope texts flagged",
    "before": "Accuracy on the old classes, before retraining",
    "after": "The same, after retraining with a new class",
    "new_class": "Accuracy on the new class",
}


def table(scores: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the rows that docs/make_results.py prints. Where there are several seeds, a cell is their mean."""
    rows = []
    for key, title in TITLES.items():
        cells = {name: by_key[key] for name, by_key in sorted(scores.items()) if key in by_key}
        cells = {name: mean(value) if isinstance(value, list) else value for name, value in cells.items()}
        if cells:
            rows.append({"Percent": title} | cells | {"Mean": mean(cells.values()) if len(cells) == 5 else None})
    return {"formats": dict.fromkeys([*scores, "Mean"], "{:.1f}"), "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("data/few-labels"))
    parser.add_argument("--steps", nargs="+", choices=list(STEPS), default=list(STEPS))
    parser.add_argument("--sets", nargs="+", choices=list(UNRELATED), default=list(UNRELATED))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "labelling.json")
    options = parser.parse_args()
    stored = read_json(options.out) if options.out.exists() else {"scores": {}, "done": []}
    for step in options.steps:
        for name in options.sets:
            if f"{step} {name}" in stored["done"]:
                continue
            train, test = (read_rows(options.data / name / file) for file in ("train.csv", "test.csv"))
            with tempfile.TemporaryDirectory() as folder:
                scores = STEPS[step](train, test[:TEST_ROWS], options.data / UNRELATED[name], Path(folder))
            print(f"{step}, {name}: {scores}", flush=True)
            stored["scores"].setdefault(name, {}).update(scores)
            stored["done"].append(f"{step} {name}")
            write_json(options.out, stored | table(stored["scores"]) | {"published_with": __version__})


if __name__ == "__main__":
    main()
