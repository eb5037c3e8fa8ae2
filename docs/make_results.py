"""Write the measured tables and the picture from benchmarks/results: `make docs`. A test fails if they differ.

A page holds a table between the lines `<!-- results: NAME -->` and `<!-- end -->`. NAME is one of `_TABLES`, which
gather fine-tuned runs, or else the file NAME.json. Such a file needs no code here: its `rows` map each column's
title to a value, and its `formats` may give a column a template, such as "{:.1f}" or, for a pair, "{} to {}".
The columns in `bold_highest` show their winner, and a `caption` follows the table.
"""

import json
import re
from pathlib import Path
from statistics import mean
from typing import Any

import yaml

ROOT = Path(__file__).parents[1]
PICTURE = "docs/images/figure2-left.png"
Results = dict[str, Any]  # each file's content, by its name without .json
Row = dict[str, str]

_BLOCK = re.compile(r"^(<!-- results: (\S+) -->\n).*?^<!-- end -->$", re.MULTILINE | re.DOTALL)
_METRICS = {"accuracy": "Accuracy", "f1": "F1", "matthews_correlation": "Matthews", "pearson": "Pearson"}
_TASKS = ["story_cloze", "sst2", "stsb", "mrpc", "race", "rte", "cola"]
_SAMPLED_TASKS = ["scitail", "snli", "mnli", "qnli", "qqp"]  # whose whole training sets were not at hand
_ABLATIONS = {"no-pretraining": "no_pretraining", "no-auxiliary-loss": "no_auxiliary_lm"}  # as table5.yaml names them


def read_results(root: Path) -> Results:
    return {file.stem: json.loads(file.read_bytes()) for file in sorted(root.glob("benchmarks/results/*.json"))}


def _score(run: dict[str, Any], *splits: str) -> dict[str, Any]:
    """Return the score on the first of these splits that the run has."""
    scores = {score["split"]: score for score in [run["result"], *run["result"].get("other_splits", [])]}
    return next(scores[split] for split in splits if split in scores)


def _headline(metrics: dict[str, float]) -> float:
    return 100 * next(iter(metrics.values()))


def _scores_on(runs: list[dict[str, Any]], split: str) -> list[dict[str, Any]]:
    scores = [score for run in runs for score in [run["result"], *run["result"].get("other_splits", [])]]
    return [score for score in scores if score["split"] == split]


def _spread(scores: list[dict[str, Any]]) -> tuple[float, str]:
    """Return the mean score, with the range of several runs or the 95% interval of one."""
    values = [_headline(score["metrics"]) for score in scores]
    if len(values) > 1:
        return mean(values), f"{min(values):.1f} to {max(values):.1f} over {len(values)} runs"
    low, high = scores[0]["interval"]
    return values[0], f"{100 * low:.1f} to {100 * high:.1f}"


def _machine(name: str, precision: str, **others: Any) -> str:
    """Name a device by its maker and family, which are the first two words."""
    return f"{' '.join(name.replace('(R)', '').split()[:2])}, {precision}"


def _recipe(name: str) -> Any:
    return yaml.safe_load((ROOT / f"recipes/{name}.yaml").read_bytes())


def _task_row(task: str, results: Results, kinds: str) -> Row:
    """Every run of the task counts. The score is that on test where any run has one."""
    recipe = _recipe(f"tasks/{task}")
    row = {"Task": recipe["title"], "Metric": _METRICS[recipe["metrics"][0]]}
    row["Paper, on test"] = f"{_headline(recipe['paper']):.1f}"
    runs = [run for name, run in results.items() if re.fullmatch(rf"{task}-({kinds})", name)]
    if not runs:
        return row | {"gptcli": "not run"}
    on_test, on_dev = _scores_on(runs, "test"), _scores_on(runs, "dev")
    scores, (value, spread) = on_test or on_dev, _spread(on_test or on_dev)
    row |= {"gptcli": f"**{value:.1f}**", "95% interval, or range": spread}
    row["Scored on"] = f"{scores[0]['split']}, {scores[0]['examples']:,}"
    if on_test and on_dev:
        value, spread = _spread(on_dev)
        row["On dev"] = f"{value:.1f} ({spread})" if len(on_dev) > 1 else f"{value:.1f}"
    row["Training rows"] = "all"
    if task in _SAMPLED_TASKS:
        row["Training rows"] = f"{runs[0]['result']['train_examples']:,} of {recipe['published_sizes']['train']:,}"
    if "stopped_at_step" in runs[0]:
        row["Training rows"] = f"all, stopped at {runs[0]['stopped_at_step'] / runs[0]['steps']:.0%}"
    machines = dict.fromkeys(_machine(**run["hardware"]) for run in runs)
    return row | {"Run on": "; ".join(machines)}


def _paper_scores(results: Results) -> list[Row]:
    whole = [_task_row(task, results, r"first|full|stopped|repeat-\d+") for task in _TASKS]
    sampled = [_task_row(task, results, "sample") for task in _SAMPLED_TASKS]
    return [*whole, {"Task": "*From a sample, so not comparable:*"}, *sampled]


def _only(columns: list[str], rows: list[Row]) -> list[Row]:
    return [{column: row.get(column, "") for column in columns} for row in rows]


def _short_paper_scores(results: Results) -> list[Row]:
    columns = ["Task", "Paper, on test", "gptcli", "95% interval, or range", "Scored on", "Training rows"]
    return _only(columns, _paper_scores(results))


def _gain(difference: dict[str, Any]) -> str:
    gain, low, high = (100 * difference[key] for key in ("difference", "low", "high"))
    return f"**{gain:+z.1f}** ({low:+z.1f} to {high:+z.1f})"


def _table5(results: Results) -> list[Row]:
    study = _recipe("studies/table5")
    papers = {variant["name"]: variant["paper"] for variant in study["variants"]}
    rows = []
    for ablation, variant in _ABLATIONS.items():
        for task in ("stsb", "mrpc", "cola", "rte"):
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


def _from_scratch_scores(results: Results) -> list[Row]:
    study = _recipe("studies/table5")
    cells = [cell for cell in results.get("from-scratch", {}).get("cells", []) if cell["study"] == "table5"]
    titles = {task: _recipe(f"tasks/{task}")["title"] for task in study["tasks"]}
    rows = []
    for variant in study["variants"] if cells else ():
        scores = {cell["task"]: _headline(cell["metrics"]) for cell in cells if cell["variant"] == variant["name"]}
        row = {"Variant": variant["title"]} | {titles[task]: f"{scores[task]:.1f}" for task in titles}
        rows.append(row | {"Average": f"**{mean(scores.values()):.1f}**"})
    return rows


def _from_scratch_claims(results: Results) -> list[Row]:
    """Leave out the zero-shot scores that ended at chance, which the picture shows."""
    rows = []
    for claim in results.get("from-scratch", {}).get("claims", []):
        if claim["study"] == "table5" or claim["verdict"] != "no verdict":
            paper = "" if claim["paper_difference"] is None else f"{100 * claim['paper_difference']:+.1f}"
            row = {"Claim": claim["claim"], "Verdict": claim["verdict"], "Difference, with its interval": _gain(claim)}
            rows.append(row | {"In the paper": paper})
    return rows


def _few_labels_short(results: Results) -> list[Row]:
    return _only(["Tool", "Mean", "Core-seconds each"], _rows_of_file(results.get("few-labels-400", {})))


def _few_labels_confidence(results: Results) -> list[Row]:
    """Pool the five sets' bins of confidence."""
    scores = results.get("few-labels-400", {}).get("scores", {}).get("gptcli", {})
    bins = [one for score in scores.values() for one in score["confidence_bins"]]
    rows = [{"Confidence": title} for title in ("Rows", "Mean confidence", "Accuracy")]
    for low, high in sorted({(one["low"], one["high"]) for one in bins}):
        alike = [one for one in bins if one["low"] == low]
        count = sum(one["examples"] for one in alike)
        means = [sum(one[key] * one["examples"] for one in alike) / count for key in ("confidence", "accuracy")]
        for row, cell in zip(rows, [f"{count:,}", *(f"{value:.2f}" for value in means)], strict=True):
            row[f"{low:g} to {high:g}"] = cell
    return rows if bins else []


def _short_speed(results: Results) -> list[Row]:
    return _only(["Work", "Speed-up over Transformers (range)"], _rows_of_file(results.get("speed", {})))


_TABLES = {
    "few-labels-short": _few_labels_short,
    "few-labels-confidence": _few_labels_confidence,
    "speed-short": _short_speed,
    "paper-scores": _paper_scores,
    "paper-scores-short": _short_paper_scores,
    "table5": _table5,
    "figure2-left": _figure2_left,
    "from-scratch-scores": _from_scratch_scores,
    "from-scratch-claims": _from_scratch_claims,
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
