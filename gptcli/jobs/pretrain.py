"""Pretrain a language model on a corpus (paper, section 3.1)."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gptcli.data.corpus.batches import TextBatches
from gptcli.data.corpus.sources import Corpus, find_corpus
from gptcli.data.corpus.token_cache import learn_tokenizer, tokenise
from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import RunError, UsageError
from gptcli.model import GptcliConfig, GptcliForCausalLM
from gptcli.model.lstm import default_lstm_units
from gptcli.model.weights.decoder_config import nanochat_config
from gptcli.records import Preset, as_list, find_recipe, read_recipe
from gptcli.results import PretrainResult
from gptcli.runs.configs import count_parameters
from gptcli.runs.models import StoredModel, find_tokenizer
from gptcli.runs.record import Identity, RunInputs, RunRecord, read_run
from gptcli.runs.saving import generation_config, special_token_ids
from gptcli.runs.start import find_start, tokenizer_for_run
from gptcli.scoring.likelihood import mean_loss, perplexity
from gptcli.settings import ARCHITECTURE, PAPER_FINETUNE_LR, PRETRAIN_OUT, PretrainSettings, resolve
from gptcli.system.files import write_text
from gptcli.system.hardware import Hardware
from gptcli.system.memory import BYTES_TO_TRAIN, require_memory
from gptcli.training.cost import pretraining_tokens_per_second
from gptcli.training.held_out import HeldOutText
from gptcli.training.run import Plan, Run, open_run
from gptcli.training.schedule import peak_rate
from gptcli.training.sizing import CHOSEN_KEYS, choose_size

log = logging.getLogger(__name__)

_CONFIG_KEYS = {"layers": "n_layer", "width": "n_embd", "heads": "n_head", "norm": "norm", "backbone": "backbone"}
_CONFIG_KEYS |= ARCHITECTURE
UNIGRAM_MARGIN = 0.25  # in nats; a loss this close to the unigram loss means that the model has learnt little
_VALIDATIONS, _VALIDATIONS_BEFORE_WARNING = 10, 4


@dataclass(frozen=True)
class PretrainPlan(Plan):
    settings: PretrainSettings
    sources: list[str]
    corpus: Corpus
    tokenizer: Tokenizer | None  # None means that one is trained on the corpus
    title = "Pretraining"

    @property
    def identity(self) -> Identity:
        fingerprints = {
            "corpus": self.corpus.fingerprint,
            "starting model": self.start and self.start.fingerprint,
            "tokenizer": self.tokenizer and self.tokenizer.fingerprint,
        }
        return Identity(command="pretrain", settings=self.settings.model_dump(), fingerprints=fingerprints)


def pretrain(
    corpus: str | Path | Sequence[str | Path] = (),
    *,
    preset: str | Path | None = None,
    tokenizer: str | Path | None = None,
    model: str | Path | None = None,
    out: str | Path = PRETRAIN_OUT,
    overwrite: bool = False,
    **settings: Any,
) -> PretrainResult:
    """Pretrain a language model, or resume the run in `out`. `settings` override those of the preset."""
    out, start = Path(out), None
    plan_from = partial(plan_pretraining, as_list(corpus), preset, tokenizer, overrides=settings)
    if model is not None:  # continued pretraining
        device = Hardware(settings.get("device", "auto")).device
        start = find_start(model, out, overwrite, device, lambda one: plan_from(one).identity)
    plan = plan_from(start)
    if plan.settings.fit_to_minutes:
        plan = _fit_to_minutes(plan, read_run(out), overwrite, settings)
    return run_pretraining(plan, out, overwrite)


def run_pretraining(plan: PretrainPlan, out: Path, overwrite: bool = False) -> PretrainResult:
    """Carry out a planned pretraining in `out`. If that run is already finished, return its stored result."""
    settings = plan.settings
    folder = out.resolve()
    is_inside_corpus = any(Path(source) in (folder, *folder.parents) for source in plan.sources)
    if is_inside_corpus and any(folder in Path(file).resolve().parents for file in plan.corpus.files):
        raise UsageError(f"--out {out} holds part of the corpus. Use another folder for the run.")
    if plan.start:
        log.info(plan.start.describe())
    else:
        config = new_config(settings, plan.tokenizer.size if plan.tokenizer else settings.vocab_size)
        hint = "Lower its layers, width, context or vocab_size."
        require_memory(count_parameters(config), BYTES_TO_TRAIN, plan.hardware.device, "The new model", hint)
        log.info(f"Model: new ({config.shape_summary})")
    with open_run(plan, out, overwrite) as run:
        if replaced := {*map(Path.resolve, run.folder.own_files())} & {Path(f).resolve() for f in plan.corpus.files}:
            raise UsageError(f"{min(replaced)} is an input file, which this run would overwrite. Use another --out.")
        return run.stored_result(PretrainResult) or _train(plan, run)


def _train(plan: PretrainPlan, run: Run) -> PretrainResult:
    """Tokenise the corpus, build the model, train it, score it on the held-out text and save it."""
    settings, hardware, start = plan.settings, plan.hardware, plan.start
    if run.folder.record.steps:  # a resumed run must get the same tokens, even if the reader has changed since
        plan = replace(plan, corpus=replace(plan.corpus, reader_version=run.folder.record.inputs.corpus_reader))
    else:
        plan.corpus.refuse_unused_settings()
    tokenizer = plan.tokenizer or hardware.on_main(lambda: _train_tokenizer(plan, run))
    tokenizer = tokenizer_for_run(tokenizer, run.folder)
    hardware.on_main(lambda: tokenise(plan.corpus, tokenizer).text_bytes)  # one process fills the cache
    tokens = tokenise(plan.corpus, tokenizer)  # and all read it
    ids = tokens.ids[: settings.max_tokens]
    opening = tokenizer.text_opening
    batches = TextBatches(ids, settings.context, settings.val_share, settings.batch_size, settings.seed, opening)
    log.info(f"Corpus: {len(ids):,} tokens, of which {sum(map(len, batches.held_out())):,} are held out.")
    if tokens.joined_lines:
        log.info(f"Joined {tokens.joined_lines:,} lines of hard-wrapped prose. --set unwrap=false keeps them apart.")

    model = _initial_model(plan, tokenizer)
    run.place(model)
    held_out = HeldOutText(model, tokenizer, batches, hardware)
    start_val_loss = mean_loss(held_out.losses())[0] if start else None

    base_model = start.as_input() if start else {"model": None}
    inputs = RunInputs(corpus=plan.sources, corpus_reader=plan.corpus.reader_version, **base_model)
    run.shown_scores.append({"step": 0, "unigram_loss": tokens.unigram_loss})
    # One optimizer step per iteration (see training/loop.py). The loop body only evaluates and saves snapshots.
    for step in run.train(model, tokenizer, batches, inputs):
        if step.is_time_to_show:
            run.shown_scores += held_out.show(step.number)
        if settings.snapshots and step.number in snapshot_steps(settings.snapshots, run.steps):
            run.recovery.require_finite_weights()
            model.config.pretraining_tokens = _total_tokens(start, run.state.tokens)
            run.write(run.save_model, f"checkpoints/snapshot-{step.number:08d}")
        interval = max(run.steps // _VALIDATIONS, 50)
        if step.number % interval == 0:
            loss = step.scores["val_sample_loss"] = held_out.sample_loss(hardware)
            log.info(f"Step {step.number:,}: loss {loss:.3f} on part of the held-out text.")
            if step.number == _VALIDATIONS_BEFORE_WARNING * interval and step.number < run.steps:
                _warn_if_stuck(loss, tokens.unigram_loss, run, f"After {step.number:,} steps the")

    losses = held_out.losses()
    val_loss, val_tokens = mean_loss(losses)
    if not math.isfinite(val_loss):
        raise RunError(f"The held-out loss is not finite after step {run.steps}, so nothing was saved. Lower --lr.")
    _warn_if_stuck(val_loss, tokens.unigram_loss, run, "The")
    rows = held_out.bits_and_bytes(losses)
    result = PretrainResult(
        out=str(run.folder.path),
        steps=run.steps,
        parameters=model.num_parameters(),
        tokens=run.state.tokens,
        tokens_per_second=run.state.per_second(run.state.timed_tokens),
        train_loss=run.state.train_loss,
        val_loss=val_loss,
        val_perplexity=perplexity(val_loss),
        val_tokens=val_tokens,
        start_val_loss=start_val_loss,
        bits_per_byte=sum(row["bits"] for row in rows) / max(sum(row["bytes"] for row in rows), 1),
        unigram_loss=tokens.unigram_loss,
        skipped_updates=run.state.skipped_updates,
        sample=held_out.continuation(60).strip(),
    )

    model.config.pretraining_tokens = _total_tokens(start, run.state.tokens)
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    return run.finish(result, lambda folder: write_text(folder / "scores-held-out.jsonl", lines))


def plan_pretraining(
    sources: Sequence[str | Path],
    preset: str | Path | None,
    tokenizer: str | Path | None,
    start: StoredModel | None,
    overrides: Mapping[str, Any],
) -> PretrainPlan:
    """Resolve the settings and find the corpus and the tokenizer, without doing any slow work."""
    recipe = read_recipe(Preset, find_recipe("preset", preset or "small")).settings
    inherited = {} if start is None else _inherited_settings(start, recipe, keep_lr=preset is not None)
    settings, execution = resolve(PretrainSettings, recipe, inherited, overrides)
    if start:
        _check_can_continue(start, settings)
    taken = None if tokenizer is None else find_tokenizer(tokenizer)
    if start and taken and taken.fingerprint != start.tokenizer.fingerprint:
        raise UsageError(
            f"The tokenizer {tokenizer} is not the one that {start.name} was trained with. Leave out --tokenizer."
        )
    hardware = Hardware(execution.device, execution.precision)
    how = settings.model_dump(include={"text_column", "unwrap", "end_of_document", "max_tokens"})
    corpus = hardware.on_main(lambda: find_corpus(sources, reading=settings.reading, **how))
    names = [str(Path(source).resolve() if Path(source).exists() else source) for source in sources]
    return PretrainPlan(settings, execution, hardware, start, names, corpus, start.tokenizer if start else taken)


def _check_can_continue(start: StoredModel, settings: PretrainSettings) -> None:
    start.require_language_model()
    name, config = start.name, start.config
    for ours, theirs in (_CONFIG_KEYS | {"vocab_size": "vocab_size"}).items():
        own = getattr(config, theirs)
        if getattr(settings, ours) not in (own, None):
            raise UsageError(f"{name} has {ours}={own}, which continued pretraining cannot change.")
    if settings.context > config.n_positions:
        raise UsageError(f"{name} has a context of {config.n_positions}, so context cannot be {settings.context}.")


def _fit_to_minutes(
    plan: PretrainPlan, earlier: RunRecord | None, overwrite: bool, given: Mapping[str, Any]
) -> PretrainPlan:
    """Choose the model's size for `--preset auto`. A resumed run keeps the size that it recorded."""
    minutes = plan.settings.minutes
    if plan.start or not minutes:
        raise UsageError("--preset auto sizes a new model to --minutes. Leave out --model, --steps and --epochs.")

    def tokens_per_second(settings: PretrainSettings) -> float:
        config = new_config(settings, settings.vocab_size)
        return pretraining_tokens_per_second(config, settings, plan.hardware, min(minutes / 5, 3))

    is_same = earlier and earlier.settings.get("fit_to_minutes") and earlier.settings["minutes"] == minutes
    is_replaced = overwrite and earlier and (earlier.result or earlier.fingerprints != plan.identity.fingerprints)
    if earlier and is_same and not is_replaced:
        chosen = {key: earlier.settings[key] for key in CHOSEN_KEYS}
    else:
        chosen = choose_size(plan.settings, plan.corpus.size_bytes, tokens_per_second)
    settings, _ = resolve(PretrainSettings, plan.settings.model_dump(), chosen, given)
    summary = ", ".join(f"{key}={getattr(settings, key)}" for key in CHOSEN_KEYS)
    log.info(f"Chosen for {minutes:g} minutes on this machine: {summary}.")
    return replace(plan, settings=settings)


def new_config(settings: PretrainSettings, vocab_size: int) -> GptcliConfig:
    """Return the config of a new model with these settings."""
    shape = {theirs: getattr(settings, ours) for ours, theirs in _CONFIG_KEYS.items()}
    if settings.backbone == "lstm":
        shape |= {"n_layer": 1, "lstm_units": settings.lstm_units or default_lstm_units(settings), "use_cache": False}
    if settings.backbone == "stock":
        stock = nanochat_config(settings.layers, settings.width, settings.heads, settings.context)
        shape |= {"norm": "pre", "stock": stock}
    shape |= settings.model_dump(include={"dropout", "kernels"})
    return GptcliConfig(**shape, vocab_size=vocab_size, n_positions=settings.context)


def snapshot_steps(count: int, steps: int) -> list[int]:
    """Return log-spaced steps over the last two orders of magnitude of the run."""
    return sorted({max(round(step), 1) for step in np.geomspace(steps, max(steps / 100, 1), count)})


def _inherited_settings(start: StoredModel, recipe: Mapping[str, Any], keep_lr: bool) -> dict[str, Any]:
    """Return the settings that continued pretraining takes from its base model."""
    config = start.config
    inherited = {ours: getattr(config, theirs) for ours, theirs in _CONFIG_KEYS.items()}
    inherited |= {"ffn_width": None, "vocab_size": config.vocab_size, "finetune_lr": config.finetune_lr}
    inherited["context"] = min(resolve(PretrainSettings, recipe, {"steps": 1})[0].context, config.n_positions)
    # The default preset's learning rate is tuned for a small new model, and would wreck a large trained one.
    return inherited if keep_lr else inherited | {"lr": config.finetune_lr or PAPER_FINETUNE_LR}


def _train_tokenizer(plan: PretrainPlan, run: Run) -> Tokenizer:
    """Train a tokenizer on the corpus. A resumed run loads the one in its folder, in case the cache is gone."""
    recorded, folder = run.folder.record.tokenizer_fingerprint, run.folder.path
    with suppress(UsageError):
        if recorded and (tokenizer := Tokenizer.load(folder, str(folder))).fingerprint == recorded:
            return tokenizer
    tokenizer = learn_tokenizer(plan.corpus, plan.settings.vocab_size)
    if recorded and tokenizer.fingerprint != recorded:
        raise UsageError(f"The tokenizer in {folder} is damaged, and cannot be learnt again as it was. Restore it.")
    if tokenizer.size < plan.settings.vocab_size:
        log.info(f"The corpus fills only {tokenizer.size:,} of the vocabulary's {plan.settings.vocab_size:,} entries.")
    return tokenizer


def _initial_model(plan: PretrainPlan, tokenizer: Tokenizer) -> GptcliForCausalLM:
    settings = plan.settings
    torch.manual_seed(settings.seed)
    if plan.start:
        model = plan.start.language_model(dropout=settings.dropout, kernels=settings.kernels)
    else:
        model = GptcliForCausalLM(new_config(settings, tokenizer.size))
        model.transformer.start_for_pretraining()
    model.config.update(special_token_ids(tokenizer, for_task=False) | {"finetune_lr": settings.finetune_lr})
    model.config.pretraining_tokens = _total_tokens(plan.start, 0)
    model.generation_config = generation_config(model.config, plan.start.folder if plan.start else None)
    return model


def _total_tokens(start: StoredModel | None, tokens: int) -> int | None:
    before = start.config.pretraining_tokens if start else 0
    return None if before is None else before + tokens


def _warn_if_stuck(loss: float, unigram_loss: float, run: Run, opening: str) -> None:
    if loss > unigram_loss - UNIGRAM_MARGIN:
        rate = peak_rate(run.plan.settings, run.steps)
        log.warning(
            f"{opening} held-out loss is {loss:.2f}, and token frequencies alone give {unigram_loss:.2f} (the unigram "
            f"loss). Train for longer. If the loss has stalled, try an --lr below {rate:.3g}, or a longer warm-up."
        )
