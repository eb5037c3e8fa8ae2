"""Write the report in every format. Each file is replaced whole, so it can be read while the study runs."""

import base64
import json
import os
import re
import shutil
from pathlib import Path

from filelock import FileLock

from gptcli.errors import UsageError
from gptcli.records import as_list
from gptcli.results import AblateResult, CellScore
from gptcli.studies.expand import Experiment
from gptcli.studies.report.document import Report, build_report
from gptcli.studies.report.figures import Shorten, draw_curves, draw_findings, draw_scores
from gptcli.system.files import replacing, write_json, write_text
from gptcli.system.templates import render
from gptcli.tables import write_table

FINDINGS_FILE = "findings.png"
_BY_METRIC = ("metrics", "interval", "part_intervals", "metric_examples", "baseline", "bag_of_words")
_CSV_FIELDS = [name for name in CellScore.model_fields if name not in _BY_METRIC]


def figure_file(study: str) -> str:
    return re.sub(r"[^A-Za-z0-9-]", "-", study) + ".png"


def curves_file(study: str) -> str:
    return figure_file(f"{study}-curves")


def check_folder(experiment: Experiment) -> None:
    """Refuse a folder that is not a study's if the report would replace a file in it."""
    out = experiment.request.out
    figures = [file(study.name) for study in experiment.studies for file in (figure_file, curves_file)]
    files = [*out.glob("report.*"), *(out / name for name in ("run.json", "reports", FINDINGS_FILE, *figures))]
    if not (out / "study.json").exists() and (out.is_file() or any(file.exists() for file in files)):
        raise UsageError(f"{out} holds something other than a study. Use another --out.")


def write_report(experiment: Experiment) -> Report:
    """Write the report in its own folder, and copy it to the top of the study folder as the latest one."""
    out, folder, shorten = experiment.request.out, experiment.request.report_folder, _path_shortener(experiment)
    with FileLock(out / ".report.lock"):  # so that no worker replaces a newer report with an older one
        if (out / "report.md").exists() and not folder.parent.exists():  # an earlier version kept no other copy
            _copy([*out.glob("report.*"), *out.glob("*.png")], folder.with_name("earlier"))
        folder.mkdir(parents=True, exist_ok=True)
        report = build_report(experiment)
        content = json.loads(shorten(json.dumps(report.content(), ensure_ascii=False)))
        result = AblateResult.model_validate(content["result"])
        images = {FINDINGS_FILE: draw_findings(result.claims)}
        for section in report.sections:
            images[figure_file(section.name)] = draw_scores(section, shorten)
            # A single pretraining that is only fine-tuned has its curve in its own folder.
            if section.scores.study.figure != "curves" and (len(section.pretrained) > 1 or not section.scores.tasks):
                images[curves_file(section.name)] = draw_curves(section, shorten)
        figures = {}
        for name, image in images.items():
            if image:
                figures[name] = base64.b64encode(image).decode()
                with replacing(folder / name) as scratch:
                    scratch.write_bytes(image)
        for page in ("report.md", "report.tex", "report.html"):
            text = render(page, report=content, figures=figures, file_of=figure_file, curves_of=curves_file)
            write_text(folder / page, text)
        write_json(folder / "report.json", content["result"])
        _write_csv(folder / "report.csv", result.cells)
        _copy([*folder.glob("report.*"), *(folder / name for name in figures)], out)
    return report


def _copy(files: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        with replacing(folder / file.name) as scratch:
            shutil.copyfile(file, scratch)


def _path_shortener(experiment: Experiment) -> Shorten:
    """Return a function that makes the study's paths relative, or cuts those outside this folder to their names."""
    values = list(dict(experiment.request).values())
    for cell in [*experiment.models, *experiment.task_cells()]:
        values += [cell.model.name, *cell.arguments.values(), *getattr(cell.plan, "sources", [])]
    texts = {text for value in values if isinstance(value, str | Path | list) for text in as_list(value)}
    outside = sorted(text for text in texts if (Path(text).anchor or text.startswith("..")) and os.path.lexists(text))
    short: dict[str, str] = {}
    for text in outside:
        path = Path(os.path.normpath(Path.cwd() / text))  # unlike resolve(), this keeps the name of a link
        if not any(Path(other) in Path(text).parents for other in outside):  # a path inside another keeps its ending
            name = path.name if path.name not in short.values() else f"{path.parent.name}/{path.name}"
            short[text] = path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else name
    short |= {json.dumps(text, ensure_ascii=False)[1:-1]: name for text, name in short.items()}
    pattern = re.compile(rf"(?<![\w.])({'|'.join(map(re.escape, sorted(short, key=len, reverse=True)))})(?!\w)")
    return lambda text: pattern.sub(lambda match: short[match[0]], text) if short else text


def _write_csv(path: Path, scores: list[CellScore]) -> None:
    """Write a row for each metric of each score."""
    after_status = _CSV_FIELDS.index("status") + 1
    columns = [*_CSV_FIELDS[:after_status], "metric", "value", "baseline", *_CSV_FIELDS[after_status:], "bag_of_words"]
    with write_table(path, columns) as write:
        for score in scores:
            for metric, value in (score.metrics or {"": None}).items():
                row = dict(score) | {"metric": metric, "value": value}
                row |= {"baseline": score.baseline.get(metric), "bag_of_words": score.bag_of_words.get(metric)}
                row["examples"] = score.metric_examples.get(metric, score.examples)
                write([row[column] for column in columns])
