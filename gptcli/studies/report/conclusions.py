"""Write the opening of a report: its title, and its conclusions in plain sentences."""

from gptcli.metrics import find_metric
from gptcli.results import ClaimResult, format_metric
from gptcli.studies.cell import Cell
from gptcli.studies.estimate import format_count, lstm_caveats
from gptcli.studies.report.claims import is_stalled
from gptcli.studies.report.tables import StudyScores, signed

_MAX_LISTED = 8
_OPENINGS = {"supported": "support", "contradicted": "contradict", "not resolved": "do not settle"}


def title_of(studies: list[StudyScores]) -> str:
    """Use the studies' descriptions. A study that has none is named after what it compares."""
    if len(studies) > 2:
        return f"{len(studies)} experiments on generative pretraining"
    first, *others = map(study_title, studies)
    return ", and ".join([first, *(one[0].lower() + one[1:] if one[1:2].islower() else one for one in others)])


def study_title(scores: StudyScores) -> str:
    study = scores.study
    on = _join([task.display_name for task in scores.tasks], "tasks") if scores.tasks else "held-out loss"
    if keys := [key.removeprefix("pretraining.") for key in study.varied_keys]:
        return study.description or f"The effect of {_join(keys, 'settings')} on {on}"
    return study.description or (f"Scores on {on}" if scores.tasks else "The held-out loss of a new model")


def conclusions_of(studies: list[StudyScores], claims: list[ClaimResult], models: list[Cell]) -> list[str]:
    sentences = []
    if stalled := {model.folder for model in models if is_stalled(model)}:
        sentences.append(
            f"{len(stalled)} of {format_count(len({m.folder for m in models if m.record}), 'pretraining run')} ended "
            "at or near the unigram loss, which token frequencies alone achieve. Such a model has learnt too little "
            "to judge a claim by. Pretrain for longer, or with a lower learning rate."
        )
    for verdict, verb in _OPENINGS.items():
        found = [claim for claim in claims if claim.verdict == verdict]
        each = [f'The results {verb} "{claim.claim}". {_describe_difference(claim)}' for claim in found]
        sentences += each if len(each) <= _MAX_LISTED else [f"The results {verb} {len(each)} claims, listed below."]
    undecided = [claim for claim in claims if claim.verdict not in _OPENINGS]
    for reason in dict.fromkeys(claim.reason for claim in undecided):
        texts = _join([f'"{claim.claim}"' for claim in undecided if claim.reason == reason], "claims")
        sentences.append(f"There is no verdict on {texts}, because {reason or 'the scores are missing'}.")
    for scores in (one for one in studies if all(claim.study != one.study.name for claim in claims)):
        for title, variant, step in scores.lines()[:_MAX_LISTED]:
            known = [(c, one) for c in scores.columns() if not c.part and (one := c.summary(variant, step)).values]
            parts = [f"{format_metric(c.metric, one.mean)} on {c.title} ({c.split})" for c, one in known]
            sentences += [f"{'The model' if title == 'default' else title} scored {', '.join(parts)}."] if parts else []
    return sentences + lstm_caveats(models)


def _describe_difference(claim: ClaimResult) -> str:
    metric = find_metric(claim.metric)
    text = f"The difference is {signed(claim, claim.difference)} {'points' if metric.is_fraction else metric.title}"
    if claim.low is not None:
        text += f" (95% interval {signed(claim, claim.low)} to {signed(claim, claim.high)})"
    paper = "" if claim.paper_difference is None else f", where the paper found {signed(claim, claim.paper_difference)}"
    return f"{text}{paper}."


def _join(names: list[str], plural: str) -> str:
    if len(names) > 4:
        return f"{len(names)} {plural}"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
