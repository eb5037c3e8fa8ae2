"""The report, in no particular file format."""

from dataclasses import dataclass

from gptcli.data.tasks.splits import Split
from gptcli.jobs.finetune import splits_for
from gptcli.model import GptcliConfig
from gptcli.results import AblateResult, CellScore, ClaimResult
from gptcli.runs.record import read_run
from gptcli.studies.budget import unlikely
from gptcli.studies.estimate import as_time
from gptcli.studies.plan import Cell, Plan
from gptcli.studies.recipe import Claim
from gptcli.studies.report.claims import judge, unnamed_differences
from gptcli.studies.report.scores import scores_of
from gptcli.studies.report.tables import StudyScores, TextTable, claims_table
from gptcli.studies.starts import StartingModel

_PAPER = "The paper's model has 12 layers of width 768, and was pretrained on BooksCorpus for 100 epochs."


@dataclass(frozen=True)
class Section:
    title: str
    scores: StudyScores
    notes: list[str]
    commands: list[str]

    @property
    def name(self) -> str:
        return self.scores.study.name

    @property
    def table(self) -> TextTable:
        return self.scores.wide()


@dataclass(frozen=True)
class Report:
    title: str
    about: list[str]
    sections: list[Section]
    method: list[str]
    command: str
    caveats: list[str]  # of the findings
    result: AblateResult

    @property
    def findings(self) -> TextTable | None:
        return claims_table(self.result.claims) if self.result.claims else None


def build_report(plan: Plan, since: float) -> Report:
    cells, sections, every_score, every_claim = plan.cells(), [], [], []
    for study, study_tasks in plan.studies:
        own = [cell for cell in cells if cell.study is study]
        by_cell = [scores_of(cell, since) for cell in own]
        scores, tasks = [score for found in by_cell for score in found], [task.data.task for task in study_tasks]
        splits = {str(cell.work.folder): cell.scored_split(cell.splits[0]) for cell in own if cell.work}
        claims = [judge(study.name, claim, tasks, [found[0] for found in by_cell], splits) for claim in study.claims]
        claims = [_in_context(found, claim, own) for found, claim in zip(claims, study.claims, strict=True)]
        notes = [*study.notes, *_troubles(own, by_cell), *_subsets(own), *_unlabelled(own)]
        if study.settings:
            notes.append(f"Settings of this study: {', '.join(f'{k}={v}' for k, v in study.settings.items())}.")
        if study.figure == "updates" and (ceilings := [t for t in tasks if t.zero_shot and t.zero_shot.ceiling]):
            listed = ", ".join(
                f"{t.display_name} {100 * (t.zero_shot.ceiling or 0):.1f}" for t in ceilings if t.zero_shot
            )
            notes.append(f"In the figure, 0 is chance and 1 is the best score before the paper: {listed}.")
        commands = list(dict.fromkeys(score.command for score in scores if score.command))
        sections.append(Section(study.description or study.name, StudyScores(study, tasks, scores), notes, commands))
        every_score += scores
        every_claim += claims
    result = AblateResult(out=str(plan.out), scale=plan.scale_name, cells=every_score, claims=every_claim)
    about, caveats = _about(plan, every_score), _caveats(plan, every_claim)
    if not every_claim:  # so there are no findings for them to follow
        about, caveats = about + caveats, []
    return Report(_title(plan, cells), about, sections, _method(plan, cells), plan.command, caveats, result)


def _about(plan: Plan, scores: list[CellScore]) -> list[str]:
    about = []
    possible = [score for score in scores if score.status != "unavailable"]
    if (done := sum(score.status == "done" for score in possible)) < len(possible):
        about.append(f"{done} of {len(possible)} scores are in.")
    if keys := plan.overruled():
        about.append(f"The command line has replaced the variants' own {', '.join(keys)}, whatever their names say.")
    return about


def _caveats(plan: Plan, claims: list[ClaimResult]) -> list[str]:
    caveats = [f'"{claim.claim}" has no verdict: {claim.reason}.' for claim in claims if claim.reason]
    if plan.choice:
        proved_wrong = tuple(unlikely(claim.claim) for claim in claims if claim.is_decided)
        caveats += [forecast for forecast in plan.choice.unanswered if not forecast.startswith(proved_wrong)]
    if any(claim.paper_difference is not None for claim in claims) and _subsets(plan.cells()):
        caveats.append("The paper's differences come from whole data sets, and ours from the subsets named below.")
    if any(claim.seeds == 1 for claim in claims):
        caveats.append("With one seed, an interval covers only the choice of scored examples. Add --seeds 3.")
    return caveats


def _in_context(found: ClaimResult, claim: Claim, cells: list[Cell]) -> ClaimResult:
    """Add the paper's difference, and withhold a verdict that would be about something else than the claim."""
    tasks = {cell.task.name: cell.task.data.task for cell in cells if not found.tasks or cell.task.name in found.tasks}
    changes: dict[str, object] = {"paper_difference": cells[0].study.paper_difference(claim, list(tasks.values()))}
    better, worse = (next(c for c in cells if c.variant.name == name) for name in (claim.better, claim.worse))
    if found.seeds and (reason := unnamed_differences(better, worse)):
        changes |= {"verdict": "no verdict", "reason": reason}
    return found.model_copy(update=changes)


def _title(plan: Plan, cells: list[Cell]) -> str:
    studies = [study.description.partition(":")[0] or study.name for study, _ in plan.studies]
    starts = [cell.start for cell in cells if not cell.start.why_unavailable]
    models = dict.fromkeys(one.given.name if one.given else f"a new {_kind(one.config)}" for one in starts)
    tasks = dict.fromkeys(cell.task.data.task.display_name for cell in cells)
    on_tasks = ", ".join(tasks) if len(tasks) <= 4 else f"{len(tasks)} tasks"
    return f"{', '.join(dict.fromkeys(studies))}: {' and '.join(models) or 'no model'} on {on_tasks}"


def _method(plan: Plan, cells: list[Cell]) -> list[str]:
    models = list(dict.fromkeys(_describe(cell.start) for cell in cells if not cell.start.why_unavailable))
    method = [f"Model: {model}." for model in models] + [_PAPER]
    changed = plan.scale.settings | plan.overrides
    if listed := [f"{key}={value}" for key, value in changed.items() if key in type(cells[0].settings).model_fields]:
        method.append(f"Fine-tuning differs from the paper's in: {', '.join(listed)}.")
    method.append(
        "Scores other than RMSE are × 100, with their 95% interval over the scored examples and any fine-tuning "
        "seeds, and ± the standard deviation over those seeds. Each model is pretrained once. A column names its "
        "metric, its split and the examples scored; the paper's are single runs on test sets."
    )
    folders = {work.folder for cell in cells for work in (cell.work, cell.start.pretraining) if work and work.result()}
    if runs := [run for folder in sorted(folders) if (run := read_run(folder))]:
        machines = dict.fromkeys(f"{run.hardware.get('name')} in {run.hardware.get('precision')}" for run in runs)
        versions = dict.fromkeys(f"gptcli {r.versions.get('gptcli')} and torch {r.versions.get('torch')}" for r in runs)
        method.append(f"Run on {'; '.join(machines)}, with {'; '.join(versions)}.")
        if seconds := sum(run.training_seconds or 0 for run in runs):
            method.append(f"Training took {as_time(seconds)} in all, without set-up and scoring.")
    return method


def _kind(config: GptcliConfig) -> str:
    return f"Transformer of {config.shape_in_words}" if config.backbone == "transformer" else config.shape_in_words


def _describe(start: StartingModel) -> str:
    config, source = start.config, start.pretraining
    tokens = ((source.result() or {}).get("tokens") if source else config.pretraining_tokens) or 0
    rate = source.plan.settings.finetune_lr if source else config.finetune_lr
    parts = [_kind(config), f"context {config.n_positions}"]
    if tokens:
        parts.append(f"pretrained on {tokens:,} tokens")
    if rate:
        parts.append(f"default fine-tuning rate {rate:g}")
    return (f"{start.given.name}, a " if start.given else "") + ", ".join(parts)


def _troubles(cells: list[Cell], by_cell: list[list[CellScore]]) -> list[str]:
    notes = []
    for cell, scores in zip(cells, by_cell, strict=True):
        if scores[0].status == "unavailable":
            notes.append(f"{cell.variant.display_name} {scores[0].reason}.")
        elif scores[0].status == "failed":
            notes.append(f"Failed: {cell}. {scores[0].reason}")
    if chosen := [cell for cell, scores in zip(cells, by_cell, strict=True) if any(s.chosen_on_dev for s in scores)]:
        names = ", ".join(dict.fromkeys(cell.task.data.task.display_name for cell in chosen))
        notes.append(f"The epoch was chosen on dev, which flatters the dev scores of {names}.")
    if any(score.predicts_one_class for scores in by_cell for score in scores):
        notes.append("† At least one run gave the same answer to every example.")
    return list(dict.fromkeys(notes))


def _subsets(cells: list[Cell]) -> list[str]:
    """Name each split that was smaller than the publisher's, whether by sampling or because the files were."""
    smaller: dict[str, dict[str, None]] = {}
    for cell in cells:
        data, task = cell.task.data, cell.task.data.task
        used: list[Split] = [] if cell.study.zero_shot else splits_for(data, cell.settings)[:1]
        used += [data.split(name, cell.settings.max_examples) for name in cell.splits if name != "train"]
        for split in used:
            if len(split.examples) < (whole := max(split.total, task.published_sizes.get(split.name, 0))):
                smaller.setdefault(task.display_name, {})[f"{split.name} {len(split.examples):,} of {whole:,}"] = None
    listed = "; ".join(f"{name} {', '.join(sizes)}" for name, sizes in smaller.items())
    return [f"Subsets, so not comparable with the paper: {listed}."] if smaller else []


def _unlabelled(cells: list[Cell]) -> list[str]:
    left_out = [
        f"{cell.task.data.task.display_name} {name}"
        for cell in cells
        for name in cell.study.splits
        if name not in cell.splits
    ]
    return [f"Not scored, for want of labels: {', '.join(dict.fromkeys(left_out))}."] if left_out else []
