"""Write the report in every format. Each file is replaced whole, so it can be read while the study runs."""

import base64
import re
from pathlib import Path

from filelock import FileLock

from gptcli.results import CellScore
from gptcli.studies.plan import Plan
from gptcli.studies.report.document import Report, build_report
from gptcli.studies.report.figures import draw_curves, draw_findings, draw_scores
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


def write_report(plan: Plan) -> Report:
    out = plan.place.out
    with FileLock(out / ".report.lock"):  # so that no worker replaces a newer report with an older one
        report = build_report(plan)
        images = {FINDINGS_FILE: draw_findings(report.result.claims)}
        for section in report.sections:
            images[figure_file(section.name)] = draw_scores(section)
            # A single pretraining that is only fine-tuned has its curve in its own folder.
            if section.scores.study.figure != "curves" and (len(section.pretrained) > 1 or not section.scores.tasks):
                images[curves_file(section.name)] = draw_curves(section)
        figures = {}
        for name, image in images.items():
            if image:
                figures[name] = base64.b64encode(image).decode()
                with replacing(out / name) as scratch:
                    scratch.write_bytes(image)
        for page in ("report.md", "report.tex", "report.html"):
            text = render(page, report=report, figures=figures, file_of=figure_file, curves_of=curves_file)
            write_text(out / page, text)
        write_json(out / "report.json", report.result.as_json())
        _write_csv(out / "report.csv", report.result.cells)
    return report


def _write_csv(path: Path, scores: list[CellScore]) -> None:
    """A row for each metric of each score."""
    after_status = _CSV_FIELDS.index("status") + 1
    columns = [*_CSV_FIELDS[:after_status], "metric", "value", "baseline", *_CSV_FIELDS[after_status:], "bag_of_words"]
    with write_table(path, columns) as write:
        for score in scores:
            for metric, value in (score.metrics or {"": None}).items():
                row = dict(score) | {"metric": metric, "value": value}
                row |= {"baseline": score.baseline.get(metric), "bag_of_words": score.bag_of_words.get(metric)}
                row["examples"] = score.metric_examples.get(metric, score.examples)
                write([row[column] for column in columns])
