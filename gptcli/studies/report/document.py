"""Build the content of a study's report, independently of its file format."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gptcli.data.tasks.recipe import Task
from gptcli.metrics import find_metric
from gptcli.results import AblateResult, CellScore, ClaimResult
from gptcli.studies.cell import Cell
from gptcli.studies.estimate import format_count
from gptcli.studies.expand import Experiment
from gptcli.studies.recipe import Claim, Study
from gptcli.studies.report import claims as verdicts
from gptcli.studies.report.conclusions import conclusions_of, study_title, title_of
from gptcli.studies.report.method import method_of
from gptcli.studies.report.scores import read_held_out, scores_of
from gptcli.studies.report.tables import StudyScores, TextTable, claims_table, pretraining_table
from gptcli.training.finetune_plan import FinetunePlan

_FEW_CLAIMS = 3


@dataclass(frozen=True)
class Section:
    title: str
    scores: StudyScores
    models: list[Cell]
    pretrained: dict[str, list[Cell]]  # the title of each different pretraining, with its seeds
    claims: list[ClaimResult]
    notes: list[str]
    commands: list[str]

    @property
    def name(self) -> str:
        return self.scores.study.name

    def tables(self, narrow: bool = False) -> list[TextTable]:
        tables = [self.scores.narrow() if narrow else self.scores.wide()] if self.scores.tasks else []
        return [*tables, pretraining_table(self.pretrained)] if self.pretrained else tables


@dataclass(frozen=True)
class Report:
    title: str
    conclusions: list[str]
    about: list[str]
    sections: list[Section]
    method: list[str]
    command: str
    caveats: list[str]  # of the findings
    result: AblateResult

    @property
    def findings(self) -> TextTable | None:
        return claims_table(self.result.claims) if self.result.claims else None

    def content(self) -> dict[str, Any]:
        """Return everything that the templates show, as plain values."""
        sections = [
            {"name": one.name, "title": one.title, "notes": one.notes, "commands": one.commands}
            | {"tables": [asdict(table) for table in one.tables()]}
            for one in self.sections
        ]
        findings = self.findings and asdict(self.findings)
        return vars(self) | {"sections": sections, "findings": findings, "result": self.result.as_json()}


def build_report(experiment: Experiment) -> Report:
    request, models, cells = experiment.request, experiment.models, experiment.task_cells()
    sections = [
        _section(study, [m for m in models if m.study is study], [c for c in cells if c.study is study])
        for study in experiment.studies
    ]
    scores = [score for section in sections for score in section.scores.scores]
    claims = [claim for section in sections for claim in section.claims]
    page, scale = str(request.report_folder / "report.html"), Path(str(request.scale)).stem
    result = AblateResult(out=str(request.out), report=page, scale=scale, cells=scores, claims=claims)
    about, caveats = _about(experiment, scores), _caveats(cells, claims)
    tables = [section.scores for section in sections]
    title, conclusions = title_of(tables), conclusions_of(tables, claims, models)
    return Report(title, conclusions, about, sections, method_of(experiment), experiment.command, caveats, result)


def _section(study: Study, models: list[Cell], cells: list[Cell]) -> Section:
    tasks = list({cell.task.name: cell.task for cell in cells}.values())
    runs = cells or models
    by_run = [scores_of(cell) for cell in runs]
    if tasks:
        splits = {str(cell.folder): next(iter(cell.scored.values())) for cell in cells if cell.folder}
        first_splits = [found[0] for found in by_run]
        claims = [verdicts.judge(study.name, claim, tasks, first_splits, splits) for claim in study.comparisons]
    else:
        claims = [verdicts.judge_pretraining(claim, models) for claim in study.comparisons]
    claims = [_in_context(found, claim, tasks, models) for found, claim in zip(claims, study.comparisons, strict=True)]
    scores = StudyScores(study, tasks, [score for found in by_run for score in found])
    claims += verdicts.judge_zero_shot(scores, models)

    notes = [*study.notes, *_problems(runs, by_run), *_subsets(cells), *_unlabelled(cells), *_on_pretraining(models)]
    if changes := study.settings | {f"pretraining.{key}": value for key, value in study.pretraining.items()}:
        notes.append(f"Settings of this study: {', '.join(f'{key}={value}' for key, value in changes.items())}.")
    pretrained = _different_models(models)
    if tasks and study.comparisons and len(pretrained) > 1:
        notes.append("The findings compare scores on the tasks. The held-out losses may rank the models differently.")
    commands = list(dict.fromkeys(score.command for score in scores.scores if score.command))
    return Section(study_title(scores), scores, models, pretrained, claims, notes, commands)


def _different_models(models: list[Cell]) -> dict[str, list[Cell]]:
    """Group the models by pretraining run. A published model has no held-out text, and is left out."""
    if not models[0].study.tasks:
        return {m.variant.display_name: [seed for seed in models if seed.variant is m.variant] for m in models}
    by_folder: dict[Path | None, list[Cell]] = {}
    for model in models:
        if (model.job or model.record) and model.variant.settings.get("pretrained") is not False:
            by_folder.setdefault(model.folder, []).append(model)
    titled = {}
    for first, *others in by_folder.values():
        title = first.variant.display_name + (f" (shared by {len(others) + 1} variants)" if others else "")
        titled["Every variant" if len(others) + 1 == len(models) else title] = [first]
    return titled


def other_code_warning(experiment: Experiment) -> str | None:
    count = sum(cell.is_from_other_code for cell in experiment.runs())
    if not count:
        return None
    return (
        f"{format_count(count, 'finished run')} came from other code: another version of gptcli, or an edited source. "
        "Those results are kept. To replace them, add --rerun."
    )


def _about(experiment: Experiment, scores: list[CellScore]) -> list[str]:
    scale = experiment.scale
    about = [scale.description] if scale.tasks else []  # its tasks only stand in for the study's
    possible = [score for score in scores if score.status != "unavailable"]
    if (done := sum(score.status == "done" for score in possible)) < len(possible):
        about.append(f"{done} of {len(possible)} scores are finished.")
    if warning := other_code_warning(experiment):
        about.append(warning)
    if keys := experiment.overridden():
        about.append(f"The command line has replaced the variants' own {', '.join(keys)}, whatever their names say.")
    return about


def _caveats(cells: list[Cell], claims: list[ClaimResult]) -> list[str]:
    caveats = []
    if any(claim.paper_difference is not None for claim in claims) and _subsets(cells):
        caveats.append("The paper's differences come from whole data sets, and ours from the subsets named below.")
    metrics = [find_metric(claim.metric) for claim in claims]
    if names := " or ".join(dict.fromkeys(metric.title for metric in metrics if not metric.is_fraction)):
        caveats.append(
            f"Lower is better for {names}, so the difference is a reduction. A positive one supports the claim."
        )
    if any(claim.seeds == 1 and claim.verdict != "no verdict" for claim in claims):
        caveats.append("With one seed, an interval covers the choice of scored examples, but not luck in training.")
    if sum(claim.low is not None for claim in claims) > _FEW_CLAIMS:
        caveats.append("About one in 20 claims with no true difference gets a verdict by chance.")
    return caveats


def _in_context(found: ClaimResult, claim: Claim, tasks: list[Task], models: list[Cell]) -> ClaimResult:
    """Add the paper's difference, and withhold a verdict that would be about something other than the claim."""
    tasks = [task for task in tasks if not found.tasks or task.name in found.tasks]
    found = found.model_copy(update={"paper_difference": models[0].study.paper_difference(claim, tasks)})
    better, worse = (next(m for m in models if m.variant.name == name) for name in (claim.better, claim.worse))
    reason = verdicts.unnamed_differences(better, worse) if found.seeds else None
    if found.verdict not in ("no verdict", "not measured"):
        compared = [model for model in models if model.variant.name in (claim.better, claim.worse)]
        reason = reason or verdicts.stalled_pretraining(compared)
    return verdicts.without_verdict(found, reason) if reason else found


def _problems(runs: list[Cell], by_run: list[list[CellScore]]) -> list[str]:
    notes, chosen_on_dev = [], []
    for run, scores in zip(runs, by_run, strict=True):
        if scores[0].status == "unavailable":
            notes.append(f"{run.variant.display_name} {scores[0].reason}.")
        elif scores[0].status == "failed":
            notes.append(f"Failed: {run}. {scores[0].reason}")
        if any(score.chosen_on_dev for score in scores):
            chosen_on_dev.append(run.task.display_name)
    if names := ", ".join(dict.fromkeys(chosen_on_dev)):
        notes.append(f"The epoch was chosen on dev, which flatters the dev scores of {names}.")
    if any(score.predicts_one_class for scores in by_run for score in scores):
        notes.append("† At least one run made the same prediction for every example.")
    return list(dict.fromkeys(notes))


def _on_pretraining(models: list[Cell]) -> list[str]:
    notes = []
    if not models[0].study.tasks and len({model.variant.name for model in models}) > 1:
        notes.append("Two rows can differ clearly although their intervals overlap, as they share their held-out text.")
    runs = [model.record for model in models if model.record]
    if len({run.fingerprints["corpus"] for run in runs}) > 1:
        notes.append("Each model's held-out text is part of its own corpus, and the corpora differ.")
    elif len({run.tokenizer_fingerprint for run in runs}) > 1:
        notes.append("The tokenizers differ, so compare bits per byte rather than the loss per token.")
    for model in models:
        if not model.study.tasks and model.record and not read_held_out(model):
            notes.append(
                f"{model} is left out of the findings: its run lacks scores-held-out.jsonl, as those of version 0.2 "
                f"do. To run it again, add --rerun or remove {model.folder}."
            )
    return notes


def _subsets(cells: list[Cell]) -> list[str]:
    """Name each split that was smaller than the publisher's, whether by sampling or because the files were."""
    smaller: dict[str, dict[str, None]] = {}
    for cell in cells:
        task, train = cell.task, [cell.plan.train] if isinstance(cell.plan, FinetunePlan) else []
        for split in [*train, *(split for split in cell.scored.values() if split.name != "train")]:
            if len(split.examples) < (whole := max(split.total, task.published_sizes.get(split.name, 0))):
                smaller.setdefault(task.display_name, {})[f"{split.name} {len(split.examples):,} of {whole:,}"] = None
    listed = "; ".join(f"{name} {', '.join(sizes)}" for name, sizes in smaller.items())
    paper = ", so the scores cannot be compared with the paper's" if any(cell.task.paper for cell in cells) else ""
    return [f"Subsets were used{paper}: {listed}."] if smaller else []


def _unlabelled(cells: list[Cell]) -> list[str]:
    asked = [(cell, name) for cell in cells for name in cell.study.splits]
    left_out = [f"{cell.task.display_name} {name}" for cell, name in asked if name not in cell.splits]
    return [f"Not scored, because there are no labels: {', '.join(dict.fromkeys(left_out))}."] if left_out else []
