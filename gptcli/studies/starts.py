"""Where each variant's starting weights come from: the given model, a pretraining of the study's own, or nowhere."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from gptcli.errors import UsageError
from gptcli.jobs.pretrain import new_config, plan_pretraining, snapshot_steps
from gptcli.model import GptcliConfig
from gptcli.results import PretrainResult
from gptcli.runs.folder import snapshots_in
from gptcli.runs.models import StoredModel, find_model
from gptcli.runs.record import RunRecord
from gptcli.settings import PretrainSettings, merge_layers
from gptcli.studies.recipe import Scale, Study, Variant
from gptcli.studies.work import Pretraining, Workplace, as_assignments

CHECKPOINT = re.compile(r"(?:step|snapshot|checkpoint)[-_]?(\d+)")  # how a model's name gives its number of updates
_BY_STEPS = {"epochs": None, "minutes": None, "fit_to_minutes": False}


@dataclass(frozen=True)
class StartingModel:
    """Exactly one of `given`, `pretraining` and `why_unavailable` is set."""

    given: StoredModel | None = None
    pretraining: Pretraining | None = None
    why_unavailable: str | None = None

    @property
    def folder(self) -> Path | None:
        """None while the weights do not exist."""
        if self.pretraining:
            return self.pretraining.folder if self.pretraining.result() else None
        return self.given.folder if self.given else None

    @cached_property
    def config(self) -> GptcliConfig:
        if self.pretraining:
            plan = self.pretraining.plan
            return new_config(plan.settings, plan.tokenizer.size if plan.tokenizer else plan.settings.vocab_size)
        assert self.given is not None
        return self.given.config

    @property
    def pretraining_run(self) -> RunRecord | None:
        """None for stock weights, and for those that do not exist yet."""
        if self.pretraining:
            return self.pretraining.finished_run()
        run = self.given.run if self.given else None
        return run if run and run.command == "pretrain" else None

    @property
    def pretraining_result(self) -> PretrainResult | None:
        run = self.pretraining_run
        return PretrainResult.model_validate(run.result) if run else None

    @property
    def provenance(self) -> dict[str, Any] | None:
        """Return the text and the settings of the pretraining, if gptcli did all of it."""
        if self.pretraining:
            plan = self.pretraining.plan
            steps = (self.pretraining.result() or {}).get("steps", plan.settings.steps)
            return plan.settings.model_dump() | {"corpus": plan.corpus.fingerprint, "steps": steps}
        if run := _run_from_scratch(self.given):
            text = {"corpus": run.fingerprints["corpus"], "steps": run.steps}
            return PretrainSettings().model_dump() | run.settings | text
        return None

    def snapshots(self) -> dict[int | None, Path | None]:
        """Return the snapshots by step, or those to come as far as they are known."""
        if self.given and not snapshots_in(self.given.folder):  # a published checkpoint is a snapshot itself
            steps = CHECKPOINT.findall(self.given.name)
            return {int(steps[-1]) if steps else None: self.given.folder}
        if self.folder:
            return dict(snapshots_in(self.folder).items())
        settings = self.pretraining.plan.settings if self.pretraining else None
        steps_to_come = snapshot_steps(settings.snapshots, settings.steps) if settings and settings.steps else [None]
        return dict.fromkeys(steps_to_come)


@dataclass
class ModelSources:
    place: Workplace
    scale: Scale
    model: StoredModel | None
    corpus: list[str] | None  # an empty one, unlike None, is the built-in text
    overrides: dict[str, Any]  # the command line's pretraining settings
    find_model: Callable[[str | Path], StoredModel] = field(default_factory=lambda: cache(find_finished_model))
    _pretrainings: dict[Path, Pretraining] = field(default_factory=dict)
    _found: dict[str, StartingModel] = field(default_factory=dict)

    def start_of(self, study: Study, variant: Variant, seed: int | None = None) -> StartingModel:
        """With a `seed`, the variant is pretrained with it."""
        changes = merge_layers(study.pretraining, variant.pretraining, {} if seed is None else {"seed": seed})
        key = repr((sorted(changes.items()), variant.model, variant.corpus, study.zero_shot))
        if key not in self._found:
            sources = self._sources_of(variant)
            can_be_retrained = sources.follows_model or sources.corpus is not None
            is_scored_as_it_is = variant.model and not changes and ("@" in variant.model or not can_be_retrained)
            self._found[key] = sources._find(changes, snapshots=study.zero_shot and not is_scored_as_it_is)
        if variant.model and variant.corpus and self._found[key].given:
            raise UsageError(
                f'The variant "{variant.name}" starts from its model, so its corpus would go unused. Give one of them.'
            )
        return self._found[key]

    def _sources_of(self, variant: Variant) -> "ModelSources":
        """A variant with a corpus of its own is pretrained on that. One with a model starts from that."""
        if not variant.model and not variant.corpus:
            return self
        model = self.find_model(variant.model) if variant.model else None
        return replace(self, model=model, corpus=variant.corpus or self.corpus)

    @property
    def follows_model(self) -> bool:
        """Tell whether the given model's own run supplies the pretraining settings, in place of the preset."""
        return _run_from_scratch(self.model) is not None

    def _find(self, changes: dict[str, Any], snapshots: bool) -> StartingModel:
        model, record = self.model, _run_from_scratch(self.model)
        if model and not changes and (not snapshots or snapshots_in(model.folder)):
            if model.config.backbone == "lstm":
                raise UsageError(f"{model.name} is an LSTM. A study starts from a Transformer, and makes its own LSTM.")
            return StartingModel(given=model)
        corpus = self.corpus if self.corpus is not None or not record else record.inputs.corpus
        if corpus is None:
            return _unavailable(changes, f"which {model and model.name} cannot give")
        settings = merge_layers(self._settings_like(record), changes, self.overrides, {"save_weights": True})
        if settings.get("minutes"):
            raise UsageError("A study gives its models equal token budgets, so their length is in steps, not minutes.")
        if snapshots and not int(settings.get("snapshots", 0)):
            raise UsageError("A zero-shot study needs snapshots, and the scale or --set has turned them off.")
        tokenizer = model.name if model and "vocab_size" not in changes else None
        try:
            plan = plan_pretraining(corpus, self.scale.preset, tokenizer, None, settings)
        except UsageError:
            if self.corpus is not None or any(Path(source).exists() for source in corpus) or not corpus:
                raise
            return _unavailable(changes, f"and the corpus {corpus[0]} is no longer there")
        if record and self.corpus is None and plan.corpus.fingerprint != record.fingerprints["corpus"]:
            return _unavailable(changes, f"and the corpus of {model and model.name} has changed")
        if plan.settings.fit_to_minutes:
            raise UsageError(
                "A study cannot size its own model. Pretrain with --preset auto, and give that as --model."
            )
        command = ["gptcli", "pretrain", *corpus, "--preset", self.scale.preset]
        command += ["--tokenizer", tokenizer] if tokenizer else []
        work = Pretraining(self.place, plan, command + as_assignments(settings, ["save_weights"]))
        return StartingModel(pretraining=self._pretrainings.setdefault(work.folder, work))

    def _settings_like(self, record: RunRecord | None) -> dict[str, Any]:
        if record:
            same = record.settings
            snapshots = same["snapshots"] or self.scale.pretraining.get("snapshots", 0)
            return same | {"steps": record.steps, "snapshots": snapshots} | _BY_STEPS
        return self.scale.pretraining


def _run_from_scratch(model: StoredModel | None) -> RunRecord | None:
    """A model that gptcli pretrained from the start knows its text and budget, so others can be made to match it."""
    run = model.run if model else None
    return run if run and run.command == "pretrain" and not run.inputs.model else None


def _unavailable(changes: dict[str, Any], why: str) -> StartingModel:
    need = "its own pretraining" if changes else "pretraining snapshots"
    if changes == {"backbone": "lstm"}:
        need = "a pretrained LSTM"
    return StartingModel(why_unavailable=f"needs {need}, {why}: add --corpus")


def find_finished_model(name: str | Path) -> StoredModel:
    model = find_model(name)
    if model.unfinished:
        raise UsageError(f"The run in {name} is unfinished, so a study's cells would start from different weights.")
    return model
