"""Write the measured tables and the picture from benchmarks/results: `make docs`. A test fails if they differ.

A page holds a table between the lines `<!-- results: NAME -->` and `<!-- end -->`. NAME is one of `_TABLES`, which
gather fine-tuned runs, or else the file NAME.json. Such a file needs no code here: its `rows` map each column's
title to a value, and its `formats` may give a column a template, such as "{:.1f}" or, for a pair, "{} to {}".
The columns in `bold_highest` show their winner, and a `caption` follows the table.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).parents[1]
PICTURE = "docs/images/figure2-left.png"
Results = dict[str, Any]  # each file's content, by its name without .json
Row = dict[str, str]

_BLOCK = re.compile(r"^(<!-- results: (\S+) -->\n).*?^<!-- end -->$", re.MULTILINE | re.DOTALL)
_METRICS = {"accuracy": "Accuracy", "f1": "F1", "matthews_correlation": "Matthews", "pearson": "Pearson"}
_TASKS = ["story_cloze", "sst2", "stsb", "mrpc", "race", "scitail", "snli", "cola", "rte", "qnli", "qqp"]
_ABLATIONS = {"no-pretraining": "no_pretraining", "no-auxiliary-loss": "no_auxiliary_lm"}  # as table5.yaml names them


def read_results(root: Path) -> Results:
    return {file.stem: json.loads(file.read_bytes()) for file in sorted(root.glob("benchmarks/results/*.json"))}


def _score(run: dict[str, Any], *splits: str) -> dict[str, Any]:
    """Return the score on the first of these splits that the run has."""
    scores = {score["split"]: score for score in [run["result"], *run["result"].get("other_splits", [])]}
    return next(scores[split] for split in splits if split in scores)


def _headline(metrics: dict[str, float]) -> float:
    return 100 * next(iter(metrics.values()))


def _paper_scores(results: Results) -> list[Row]:
    """A score that was published first stands, whatever a later run of that task gives."""
    rows = []
    for task in _TASKS:
        if run := results.get(f"{task}-first") or results.get(f"{task}-full") or results.get(f"{task}-stopped"):
            score = _score(run, "test", "dev")
            low, high = score["interval"]
            row = {"Task": run["task"]["title"], "Metric": _METRICS[next(iter(score["metrics"]))]}
            if "stopped_at_step" in run:
                row["Task"] += f", stopped {run['stopped_at_step'] / run['steps']:.0%} through training"
            row["Paper, on test"] = f"{_headline(score['paper']):.1f}"
            row["gptcli"] = f"**{_headline(score['metrics']):.1f}**"
            row["95% interval"] = f"{100 * low:.1f} to {100 * high:.1f}"
            row["Scored on"] = f"{score['split']}, {score['examples']:,}"
            has_dev = score is not run["result"]
            row["On dev"] = f"{_headline(run['result']['metrics']):.1f}" if has_dev else ""
            row["Run on"] = f"{run['hardware']['name']}, {run['hardware']['precision']}"
            row["Per-example scores"] = "kept" if run["per_example_scores"] else "not kept"
            rows.append(row)
    return rows


def _only(columns: list[str], rows: list[Row]) -> list[Row]:
    return [{column: row[column] for column in columns} for row in rows]


def _short_paper_scores(results: Results) -> list[Row]:
    return _only(["Task", "Paper, on test", "gptcli", "95% interval", "Scored on"], _paper_scores(results))


def _gain(difference: dict[str, Any]) -> str:
    gain, low, high = (100 * difference[key] for key in ("difference", "low", "high"))
    return f"**{gain:+z.1f}** ({low:+z.1f} to {high:+z.1f})"


def _table5(results: Results) -> list[Row]:
    study = yaml.safe_load((ROOT / "recipes/studies/table5.yaml").read_bytes())
    papers = {variant["name"]: variant["paper"] for variant in study["variants"]}
    rows = []
    for ablation, variant in _ABLATIONS.items():
        for task in _TASKS:
            names = [f"{task}-full", f"{task}-{ablation}", f"{task}-{ablation}.difference"]
            if not all(name in results for name in names):
                continue
            full, ablated, difference = (results[name] for name in names)
            score = _score(ablated, difference["split"])
            row = {"Left out": ablation.removeprefix("no-").replace("-", " "), "Task": full["task"]["title"]}
            row["Trained on"] = f"{ablated['result']['train_examples']:,}"
            row["Scored on"] = f"{score['split']}, {score['examples']:,}"
            row["With it"] = f"{_headline(_score(full, score['split'])['metrics']):.1f}"
            row["Without"] = f"{_headline(score['metrics']):.1f}"
            row["Gain, with its interval"] = _gain(difference)
            row["Paper's gain, on test"] = f"{_headline(score['paper']) - 100 * papers[variant][task]:+.1f}"
            rows.append(row)
    return rows


def _runs_by_layers(results: Results) -> dict[int, Any]:
    names = {layers: f"mnli-layers-{layers}" for layers in range(12)} | {12: "mnli-full"}
    return {layers: results[name] for layers, name in names.items() if name in results}


def _figure2_left(results: Results) -> list[Row]:
    runs = _runs_by_layers(results)
    rows = []
    for split in ("dev", "train"):
        scores = {str(layers): f"{_headline(_score(run, split)['metrics']):.1f}" for layers, run in runs.items()}
        rows.append({"Layers transferred": f"Accuracy on {split}"} | scores | {"12 over 0": ""})
    if difference := results.get("mnli-layers-0.difference"):
        rows[0]["12 over 0"] = _gain(difference)
    return rows if runs else []


def _few_labels_short(results: Results) -> list[Row]:
    return _only(["Tool", "Mean", "Core-seconds each"], _rows_of_file(results.get("few-labels-400", {})))


def _few_labels_confidence(results: Results) -> list[Row]:
    """Pool the five sets' bins of confidence."""
    scores = results.get("few-labels-400", {}).get("scores", {}).get("gptcli", {})
    bins = [one for score in scores.values() for one in score["confidence_bins"]]
    rows = [{"Confidence": title} for title in ("Rows", "Its mean", "Right")]
    for low, high in sorted({(one["low"], one["high"]) for one in bins}):
        alike = [one for one in bins if one["low"] == low]
        count = sum(one["examples"] for one in alike)
        means = [sum(one[key] * one["examples"] for one in alike) / count for key in ("confidence", "accuracy")]
        for row, cell in zip(rows, [f"{count:,}", *(f"{mean:.2f}" for mean in means)], strict=True):
            row[f"{low:g} to {high:g}"] = cell
    return rows if bins else []


def _short_speed(results: Results) -> list[Row]:
    return _only(["Work", "Times the peer (range)"], _rows_of_file(results.get("speed", {})))


_TABLES = {
    "few-labels-short": _few_labels_short,
    "few-labels-confidence": _few_labels_confidence,
    "speed-short": _short_speed,
    "paper-scores": _paper_scores,
    "paper-scores-short": _short_paper_scores,
    "table5": _table5,
    "figure2-left": _figure2_left,
}


def _rows_of_file(content: dict[str, Any]) -> list[Row]:
    def cell(column: str, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        template = content.get("formats", {}).get(column, "{:,}")
        if column in content.get("bold_highest", []) and value == max(row.get(column) or 0 for row in content["rows"]):
            template = f"**{template}**"
        return template.format(*value) if isinstance(value, list) else template.format(value)

    return [{column: cell(column, value) for column, value in row.items()} for row in content.get("rows", [])]


def _markdown(rows: list[Row]) -> str:
    if not rows:
        return ""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    rule = "|"
    for column in columns:
        is_numeric = all(re.match(r"$|[*+-]*\d", row.get(column, "")) for row in rows)
        rule += "--:|" if is_numeric else "---|"
    title, *body = [columns, *([row.get(column, "") for column in columns] for row in rows)]
    lines = [f"| {' | '.join(title)} |", rule, *(f"| {' | '.join(cells)} |" for cells in body)]
    return "\n".join(lines) + "\n"


def pages(root: Path = ROOT) -> dict[Path, str]:
    """Return what each page should hold."""
    results = read_results(root)

    def block(match: re.Match[str]) -> str:
        opening, name = match.groups()
        rows = _TABLES[name](results) if name in _TABLES else _rows_of_file(results.get(name, {}))
        caption = results.get(name, {}).get("caption")
        after = f"\n{caption}\n" if caption else ""
        return f"{opening}{_markdown(rows)}{after}<!-- end -->"

    files = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    return {file: _BLOCK.sub(block, file.read_text(encoding="utf-8")) for file in files}


def plotted(root: Path = ROOT) -> dict[str, list[list[float]]]:
    """Return the picture's points for each split: the layers, the accuracy, and the two ends of its interval."""
    points: dict[str, list[list[float]]] = {}
    for layers, run in _runs_by_layers(read_results(root)).items():
        for split in ("dev", "train"):
            score = _score(run, split)
            low, high = score["interval"]
            points.setdefault(split, []).append([layers, _headline(score["metrics"]), 100 * low, 100 * high])
    return points


def draw(points: dict[str, list[list[float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.6, 3.2), layout="constrained")
    axes = figure.subplots()
    for split, line in points.items():
        layers, accuracy, low, high = zip(*line, strict=True)
        axes.plot(layers, accuracy, "o-" if split == "dev" else "o--", label=split)
        axes.fill_between(layers, low, high, alpha=0.2)
    axes.set(xlabel="Layers transferred", ylabel="Accuracy on MNLI")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    # Pixels differ between machines, so the test compares the points that the picture says it was drawn from.
    figure.savefig(path, dpi=120, metadata={"Description": json.dumps(points)})


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
    if points := plotted():
        draw(points, ROOT / PICTURE)
    else:
        (ROOT / PICTURE).unlink(missing_ok=True)
