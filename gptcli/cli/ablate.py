"""The options and terminal output of `gptcli ablate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptcli.cli import options as o
from gptcli.cli.terminal import Output, literal, table

if TYPE_CHECKING:
    from gptcli.results import AblateResult
    from gptcli.studies.report.document import Report

EXAMPLES = (
    "gptcli ablate --scale demo",
    "gptcli ablate architecture",
    "gptcli ablate table5 --model openai-community/openai-gpt --data data/ --tasks stsb --minutes 90",
    "gptcli ablate all --corpus books/ --data data/ --dry-run",
    "gptcli ablate table4 --model openai-community/gpt2 --seeds 3",
)
OPTIONS = {
    "studies": o.argument(list[str], "Study names from `gptcli recipes list`, or YAML files. Default: table5.", None),
    "scale": o.option(str, "NAME", "The size: demo, micro, cpu, gpu or paper. Default: the study's, cpu or gpu."),
    "model": o.option(str, "M", "The base model. Default without --corpus: runs/pretrain, or else the paper's."),
    "corpus": o.option(list[str], "PATH", "Text on which the study pretrains its own models."),
    "data": o.DATA,
    "tasks": o.option(str, "A,B", "Run only these tasks."),
    "splits": o.option(str, "A,B", "The splits to score, such as dev,test. Scoring test needs its labels."),
    "seeds": o.option(int, "N", "Repeat each fine-tuning (or, without tasks, each pretraining) N times.", min=1),
    "preset": o.option(str, "NAME|FILE", "The preset for new models, in place of the scale's."),
    "max_examples": o.MAX_EXAMPLES,
    "max_train_examples": o.MAX_TRAIN_EXAMPLES,
    "minutes": o.option(float, "M", "Cap the training examples so that the study takes about this long."),
    "workers": o.option(int, "N", "Run N processes, each on its own GPU or share of the CPU cores.", min=1),
    "keep_weights": o.switch("--keep-weights", "Keep every fine-tuned model, and not only its scores."),
    "rerun": o.switch("--rerun", "Repeat the runs that were made before an upgrade or an edit of the source."),
    "dry_run": o.switch("--dry-run", "Check the study, print its plan with a time estimate, and stop."),
    "out": o.option(Path, "DIR", "The study folder. Studies in one folder share runs.", default=Path("runs/ablate")),
    **o.TRAINING | o.DEVICE | o.SAVE_EVERY,
}


def run(flags: o.Flags) -> Output:
    """Reproduce the paper's tables and figures, or run a study of your own.

    A study trains several variants, compares their scores and writes a report. Finished runs are never repeated.

    Training options apply to fine-tuning, except --steps, which applies to every run. To change pretraining, use
    --set pretraining.KEY=VALUE.
    """
    from gptcli.studies.recipe import StudyRequest
    from gptcli.studies.run import run_studies

    return output_of(*run_studies(StudyRequest.of_flags(flags)))


def output_of(result: "AblateResult", report: "Report | None") -> Output:
    failed = any(cell.status == "failed" for cell in result.cells)
    failure = "Some runs failed, and the report says why. The same command tries them again." if failed else None
    return Output(result, _summary(report) if report else [], failure)


def _summary(report: "Report") -> list[Any]:
    items: list[Any] = ["", literal(report.title, "bold"), "", *report.conclusions, *report.about]
    if report.findings:
        items += ["", table(report.findings.header, report.findings.rows, report.findings.left), "", *report.caveats]
    for section in report.sections:
        items += ["", literal(section.title, "bold")]
        for scores in section.tables(narrow=True):
            items += ["", table(scores.header, scores.rows, scores.left)]
        items += ["", *section.notes] if section.notes else []
    return [*items, f"\nThe report is {report.result.report}. Markdown, LaTeX, CSV and JSON versions are beside it."]
