"""gptcli ablate"""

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
    "gptcli ablate table5 --model openai-community/openai-gpt --data data/ --minutes 60",
    "gptcli ablate all --corpus books/ --data data/ --dry-run",
    "gptcli ablate table4 --model openai-community/gpt2 --seeds 3",
)
OPTIONS = {
    "studies": o.argument(list[str], "Names from `gptcli recipes list`, or files. Default: table5.", None),
    "scale": o.option(str, "NAME", "demo, micro, cpu, gpu or paper. Default: the study's, else gpu or cpu."),
    "model": o.option(str, "M", "Default, without --corpus: runs/pretrain, else the paper's."),
    "corpus": o.option(list[str], "PATH", "Text for the study's own pretraining."),
    "data": o.DATA,
    "tasks": o.option(str, "A,B", "Only these tasks."),
    "splits": o.option(str, "A,B", "What to score, such as dev,test. test needs its labels."),
    "seeds": o.option(int, "N", "Of fine-tuning or, without tasks, of pretraining.", min=1),
    "preset": o.option(str, "NAME|FILE", "In place of the scale's own."),
    "max_examples": o.MAX_EXAMPLES,
    "max_train_examples": o.MAX_TRAIN_EXAMPLES,
    "minutes": o.option(float, "M", "Choose the tasks, examples and seeds that this time allows."),
    "workers": o.option(int, "N", "Processes to start: one to a GPU, or a share of the cores.", min=1),
    "keep_weights": o.switch("--keep-weights", "Keep each cell's fine-tuned model."),
    "rerun": o.switch("--rerun", "Replace the results of other code: before an edit or an upgrade."),
    "dry_run": o.switch("--dry-run", "Check, list the cells with a time estimate, and stop."),
    "out": o.option(Path, "DIR", "The study folder. Workers may share it.", default=Path("runs/ablate")),
    **o.TRAINING | o.DEVICE | o.SAVE_EVERY,
}


def run(flags: o.Flags) -> Output:
    """Reproduce the paper's tables and figures, or run a study of your own.

    Training options apply to fine-tuning, and --steps to every run. For pretraining: --set pretraining.KEY=VALUE.

    The default scale caps every split, of your own files too, at 8,000 rows (gpu: 50,000).
    To use them all: --set max_examples=null.
    """
    from gptcli.studies.ablate import run_studies
    from gptcli.studies.request import StudyRequest

    return output_of(*run_studies(StudyRequest.of_flags(flags)))


def output_of(result: "AblateResult", report: "Report | None") -> Output:
    failed = sum(cell.status == "failed" for cell in result.cells)
    failure = f"{failed} score(s) failed; the report says why. The same command tries them again." if failed else None
    return Output(result, _summary(report) if report else [], failure)


def _summary(report: "Report") -> list[Any]:
    items: list[Any] = ["", literal(report.title, "bold"), *report.about]
    if report.findings:
        items += ["", table(report.findings.header, report.findings.rows, report.findings.left), "", *report.caveats]
    for section in report.sections:
        items += ["", literal(section.title, "bold")]
        for scores in section.tables(narrow=True):
            items += ["", table(scores.header, scores.rows, scores.left)]
        items += ["", *section.notes] if section.notes else []
    page = Path(report.result.out, "report.html")
    return [*items, f"\nThe report is {page}, and beside it as Markdown, LaTeX, CSV and JSON."]
