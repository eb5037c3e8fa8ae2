"""The report, in no particular file format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.jobs.finetune_plan import splits_for
from gptcli.metrics import find_metric
from gptcli.results import AblateResult, CellScore, ClaimResult
from gptcli.studies.budget import unlikely
from gptcli.studies.plan import Cell, Plan, VariantModel
from gptcli.studies.recipe import Claim, Study
from gptcli.studies.report.claims import judge, judge_pretraining, unnamed_differences, without_verdict
from gptcli.studies.report.method import kind_of, method_of
from gptcli.studies.report.scores import held_out_score, read_held_out, scores_of
from gptcli.studies.report.tables import StudyScores, TextTable, ceiling_of, claims_table, pretraining_table

_FEW_CLAIMS = 3


@dataclass(frozen=True)
class Section:
    title: str
    scores: StudyScores
    models: list[VariantModel]
    pretrained: dict[str, list[VariantModel]]  # the title of each different pretraining, with its seeds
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
    about: list[str]
    sections: list[Section]
    method: list[str]
    command: str
    caveats: list[str]  # of the findings
    result: AblateResult

    @property
    def findings(self) -> TextTable | None:
        return claims_table(self.result.claims) if self.result.claims else None


def build_report(plan: Plan) -> Report:
    models, cells, sections = plan.models(), plan.cells(), []
    for study, tasks in plan.studies:
        own_models, own_cells = [m for m in models if m.study is study], [c for c in cells if c.study is study]
        sections.append(_section(study, [task.data.task for task in tasks], own_models, own_cells))
    scores = [score for section in sections for score in section.scores.scores]
    claims = [claim for section in sections for claim in section.claims]
    result = AblateResult(out=str(plan.place.out), scale=Path(plan.scale_name).stem, cells=scores, claims=claims)
    about, caveats = _about(plan, scores), _caveats(plan, claims)
    if not claims:  # so there are no findings for them to follow
        about, caveats = about + caveats, []
    return Report(_title(plan), about, sections, method_of(plan), plan.command, caveats, result)


def _section(study: Study, tasks: list[Task], models: list[VariantModel], cells: list[Cell]) -> Section:
    runs: Sequence[Cell | VariantModel]
    if tasks:
        runs, by_run = cells, [scores_of(cell) for cell in cells]
        splits = {str(cell.work.folder): cell.scored_split(cell.splits[0]) for cell in cells if cell.work}
        first_splits = [found[0] for found in by_run]
        claims = [judge(study.name, claim, tasks, first_splits, splits) for claim in study.comparisons]
    else:
        runs, by_run = models, [[held_out_score(model)] for model in models]
        claims = [judge_pretraining(claim, models) for claim in study.comparisons]
    claims = [_in_context(found, claim, tasks, models) for found, claim in zip(claims, study.comparisons, strict=True)]
    scores = StudyScores(study, tasks, [score for found in by_run for score in found])

    notes = [*study.notes, *_troubles(runs, by_run), *_subsets(cells), *_unlabelled(cells), *_on_pretraining(models)]
    if changes := study.settings | {f"pretraining.{key}": value for key, value in study.pretraining.items()}:
        notes.append(f"Settings of this study: {', '.join(f'{key}={value}' for key, value in changes.items())}.")
    if scores.draws_updates:
        listed = ", ".join(f"{task.display_name} {100 * ceiling_of(task):.1f}" for task in tasks)
        notes.append(
            f"In the figure, 0 is chance, and 1 is the best score before the paper or else a perfect one: {listed}."
        )
    pretrained = _different_models(models)
    if tasks and claims and len(pretrained) > 1:
        notes.append("The findings compare scores on the tasks. The pretraining's losses may be in another order.")
    commands = list(dict.fromkeys(score.command for score in scores.scores if score.command))
    return Section(study.description or study.name, scores, models, pretrained, claims, notes, commands)


def _different_models(models: list[VariantModel]) -> dict[str, list[VariantModel]]:
    """Variants that fine-tune one pretraining share its row. Stock weights have no held-out text, and so no row."""
    if models[0].is_scored:
        return {m.variant.display_name: [seed for seed in models if seed.variant is m.variant] for m in models}
    by_folder: dict[Path | None, list[VariantModel]] = {}
    for model in models:
        if model.variant.settings.get("pretrained") is False:
            continue
        if (source := model.start.pretraining) or model.start.pretraining_result:
            by_folder.setdefault(source.folder if source else model.start.folder, []).append(model)
    titled = {}
    for first, *others in by_folder.values():
        title = first.variant.display_name + (f" (shared by {len(others) + 1} variants)" if others else "")
        titled["Every variant" if len(others) + 1 == len(models) else title] = [first]
    return titled


def other_code_warning(plan: Plan) -> str | None:
    count = sum(work.is_from_other_code() for work in plan.works())
    if not count:
        return None
    return (
        f"{count} finished run(s) come from other code: another version of gptcli, or the source before an edit. "
        "They are reported as they were. To run them again, add --rerun, or keep them and use another --out."
    )


def _about(plan: Plan, scores: list[CellScore]) -> list[str]:
    scale = plan.sources.scale
    about = [scale.description] if scale.tasks else []  # its tasks only stand in for the study's
    possible = [score for score in scores if score.status != "unavailable"]
    if (done := sum(score.status == "done" for score in possible)) < len(possible):
        about.append(f"{done} of {len(possible)} scores are in.")
    if warning := other_code_warning(plan):
        about.append(warning)
    if keys := plan.overruled():
        about.append(f"The command line has replaced the variants' own {', '.join(keys)}, whatever their names say.")
    return about


def _caveats(plan: Plan, claims: list[ClaimResult]) -> list[str]:
    caveats = []
    for reason in dict.fromkeys(claim.reason for claim in claims if claim.reason):
        texts = [claim.claim for claim in claims if claim.reason == reason]
        if len(texts) > _FEW_CLAIMS:
            caveats.append(f"{len(texts)} claims have no verdict: {reason}.")
        else:
            caveats += [f'"{text}" has no verdict: {reason}.' for text in texts]
    if plan.choice:
        proved_wrong = tuple(unlikely(claim.claim) for claim in claims if claim.is_decided)
        caveats += [forecast for forecast in plan.choice.unanswered if not forecast.startswith(proved_wrong)]
    if any(claim.paper_difference is not None for claim in claims) and _subsets(plan.cells()):
        caveats.append("The paper's differences come from whole data sets, and ours from the subsets named below.")
    metrics = [find_metric(claim.metric) for claim in claims]
    if names := " or ".join(dict.fromkeys(metric.title for metric in metrics if not metric.is_fraction)):
        caveats.append(f"Lower is better for {names}, so a fall above 0 speaks for the claim, and one below against.")
    if any(claim.seeds == 1 and claim.verdict != "no verdict" for claim in claims):
        caveats.append("With one seed, an interval covers only the choice of scored examples. Add --seeds 3.")
    if sum(claim.low is not None for claim in claims) > _FEW_CLAIMS:
        caveats.append(
            "Of 20 claims with no true difference, about one gets a verdict by chance. This is not corrected."
        )
    return caveats


def _in_context(found: ClaimResult, claim: Claim, tasks: list[Task], models: list[VariantModel]) -> ClaimResult:
    """Add the paper's difference, and withhold a verdict that would be about something else than the claim."""
    tasks = [task for task in tasks if not found.tasks or task.name in found.tasks]
    found = found.model_copy(update={"paper_difference": models[0].study.paper_difference(claim, tasks)})
    better, worse = (next(m for m in models if m.variant.name == name) for name in (claim.better, claim.worse))
    reason = unnamed_differences(better, worse) if found.seeds else None
    return without_verdict(found, reason) if reason else found


def _title(plan: Plan) -> str:
    studies = dict.fromkeys(study.description.partition(":")[0] or study.name for study, _ in plan.studies)
    starts = [model.start for model in plan.models() if not model.start.why_unavailable]
    names = dict.fromkeys(one.given.name if one.given else f"a new {kind_of(one.config)}" for one in starts)
    models = " and ".join(names) if len(names) <= 3 else f"{len(names)} models"
    tasks = dict.fromkeys(task.data.task.display_name for _, tasks in plan.studies for task in tasks)
    on_tasks = ", ".join(tasks) if len(tasks) <= 4 else f"{len(tasks)} tasks"
    return f"{', '.join(studies)}: {models or 'no model'} on {on_tasks or 'held-out text'}"


def _troubles(runs: Sequence[Cell | VariantModel], by_run: list[list[CellScore]]) -> list[str]:
    notes, chosen_on_dev = [], []
    for run, scores in zip(runs, by_run, strict=True):
        if scores[0].status == "unavailable":
            notes.append(f"{run.variant.display_name} {scores[0].reason}.")
        elif scores[0].status == "failed":
            notes.append(f"Failed: {run}. {scores[0].reason}")
        if isinstance(run, Cell) and any(score.chosen_on_dev for score in scores):
            chosen_on_dev.append(run.task.data.task.display_name)
    if names := ", ".join(dict.fromkeys(chosen_on_dev)):
        notes.append(f"The epoch was chosen on dev, which flatters the dev scores of {names}.")
    if any(score.predicts_one_class for scores in by_run for score in scores):
        notes.append("† At least one run gave the same answer to every example.")
    return list(dict.fromkeys(notes))


def _on_pretraining(models: list[VariantModel]) -> list[str]:
    notes = []
    if models[0].is_scored and len({model.variant.name for model in models}) > 1:
        notes.append("On the same text, two rows' intervals can overlap while their difference is sure: see Findings.")
    runs = [run for model in models if (run := model.start.pretraining_run)]
    if len({run.fingerprints["corpus"] for run in runs}) > 1:
        notes.append("Each model's held-out text is part of its own corpus, and the corpora differ.")
    elif len({run.tokenizer_fingerprint for run in runs}) > 1:
        notes.append("The tokenizers differ, so compare bits per byte: a loss is for each token.")
    for model in models:
        if model.is_scored and model.start.pretraining_run and not read_held_out(model.start):
            notes.append(
                f"{model} is left out of the findings: its run lacks scores-held-out.jsonl, as those of version 0.2 "
                f"do. To run it again, add --rerun or remove {model.start.folder}."
            )
    return notes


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
    asked = [(cell, name) for cell in cells for name in cell.study.splits]
    left_out = [f"{cell.task.data.task.display_name} {name}" for cell, name in asked if name not in cell.splits]
    return [f"Not scored, for want of labels: {', '.join(dict.fromkeys(left_out))}."] if left_out else []
