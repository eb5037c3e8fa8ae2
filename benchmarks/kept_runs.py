"""Keep the small part of a fine-tuned run in a folder of results, or make a run folder of it again.

    python benchmarks/kept_runs.py keep|restore RUN RESULTS

What is kept is NAME.json, which is run.json without paths, and NAME.SPLIT.jsonl.gz, the prediction for each example.
Neither holds a text or a label of the data. A restored folder has no weights, and is enough for `gptcli compare`.
"""

import argparse
import gzip
import json
from pathlib import Path


def keep(run: Path, results: Path) -> None:
    record = json.loads((run / "run.json").read_text(encoding="utf-8"))
    record["inputs"].pop("data", None)
    record.pop("started_in", None)
    record["result"]["out"] = run.name
    record["per_example_scores"] = True
    results.mkdir(parents=True, exist_ok=True)
    for score in [record["result"], *record["result"]["other_splits"]]:
        rows = map(json.loads, (run / f"scores-{score['split']}.jsonl").read_bytes().splitlines())
        lines = "".join(json.dumps({"prediction": row["prediction"]}) + "\n" for row in rows)
        (results / f"{run.name}.{score['split']}.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))

    # Last, and whole or not at all, because this file says that the row is done.
    entries = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    partial = results / f"{run.name}.partial"
    partial.write_text("{\n" + entries + "\n}\n", encoding="utf-8")
    partial.replace(results / f"{run.name}.json")


def restore(run: Path, results: Path) -> None:
    run.mkdir(parents=True, exist_ok=True)
    (run / "run.json").write_bytes((results / f"{run.name}.json").read_bytes())
    for file in results.glob(f"{run.name}.*.jsonl.gz"):
        split = file.name.split(".")[-3]
        (run / f"scores-{split}.jsonl").write_bytes(gzip.decompress(file.read_bytes()))


if __name__ == "__main__":
    actions = {"keep": keep, "restore": restore}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=actions)
    parser.add_argument("run", type=Path)
    parser.add_argument("results", type=Path)
    arguments = parser.parse_args()
    actions[arguments.action](arguments.run, arguments.results)
