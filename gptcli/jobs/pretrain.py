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
from gptcli.data.tokenizer import END_OF_TEXT, Tokenizer
from gptcli.errors import RunError, UsageError
from gptcli.jobs.held_out import HeldOutText
from gptcli.jobs.sizing import CHOSEN_KEYS, choose_size
from gptcli.model import GptcliConfig, GptcliForCausalLM
from gptcli.model.weights.decoder_config import nanochat_config
from gptcli.records import Preset, as_list, find_recipe, read_recipe
from gptcli.results import PretrainResult
from gptcli.runs.configs import count_parameters
from gptcli.runs.models import StoredModel, find_start, find_tokenizer, tokenizer_for_run
from gptcli.runs.record import Identity, RunInputs, RunRecord, read_run
from gptcli.runs.saving import generation_config, special_token_ids
from gptcli.scoring.likelihood import mean_loss, perplexity
from gptcli.settings import ARCHITECTURE, PAPER_FINETUNE_LR, PRETRAIN_OUT, PretrainSettings, resolve
from gptcli.system.files import write_text
from gptcli.system.hardware import Hardware
from gptcli.system.memory import BYTES_TO_TRAIN, require_memory
from gptcli.system.windows import command_line
from gptcli.training.cost import pretraining_tokens_per_second
from gptcli.training.run import Plan, Run, open_run
from gptcli.training.schedule import peak_rate

log = logging.getLogger(__name__)

_CONFIG_KEYS = {"layers": "n_layer", "width": "n_embd", "heads": "n_head", "norm": "norm", "backbone": "backbone"}
_CONFIG_KEYS |= ARCHITECTURE
_NEAR_UNIGRAM = 0.25  # nats
_VALIDATIONS, _VALIDATIONS_BEFORE_WARNING = 10, 4


@dataclass(frozen=True)
class PretrainPlan(Plan):
    settings: PretrainSettings
    sources: list[str]
    corpus: Corpus
    tokenizer: Tokenizer | None  # None: learn one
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
    """Train, resume or report the run in `out`. No corpus means the built-in text. `settings` override the preset."""
    out, start = Path(out), None
    plan_from = partial(plan_pretraining, as_list(corpus), preset, tokenizer, overrides=settings)
    if model is not None:  # continued pretraining
        device = Hardware(settings.get("device", "auto")).device
        start = find_start(model, out, overwrite, device, lambda one: plan_from(one).identity)
    plan = plan_from(start)
    if plan.settings.fit_to_minutes:
        plan = _sized(plan, read_run(out), overwrite, settings)
    return run_pretraining(plan, out, overwrite)


def run_pretraining(plan: PretrainPlan, out: Path, overwrite: bool = False) -> PretrainResult:
    settings = plan.settings
    folder = out.resolve()
    is_inside_corpus = any(Path(source) in (folder, *folder.parents) for source in plan.sources)
    if is_inside_corpus and any(folder in Path(file).resolve().parents for file in plan.corpus.files):
        raise UsageError(f"--out {out} holds part of the corpus, and a run folder is never read as text. Use another.")
    if plan.start:
        log.info(plan.start.describe())
    else:
        config = new_config(settings, plan.tokenizer.size if plan.tokenizer else settings.vocab_size)
        way_out = "Lower its layers, width, context or vocab_size."
        require_memory(count_parameters(config), BYTES_TO_TRAIN, plan.hardware.device, "The new model", way_out)
        log.info(f"Model: new ({config.shape_in_words})")
    with open_run(plan, out, overwrite) as run:
        return run.stored_result(PretrainResult) or _train(plan, run)


def _train(plan: PretrainPlan, run: Run) -> PretrainResult:
    """Data, model, train, score, save."""
    settings, hardware, start = plan.settings, plan.hardware, plan.start
    tokenizer = plan.tokenizer or hardware.on_main(lambda: _own_tokenizer(plan, run))
    tokenizer = tokenizer_for_run(tokenizer, run.folder)
    hardware.on_main(lambda: tokenise(plan.corpus, tokenizer).text_bytes)  # one process fills the cache
    tokens = tokenise(plan.corpus, tokenizer)  # and all read it
    ids = tokens.ids[: settings.max_tokens]
    opening = tokenizer.text_opening
    batches = TextBatches(ids, settings.context, settings.val_share, settings.batch_size, settings.seed, opening)
    log.info(f"Corpus: {len(ids):,} tokens, of which {sum(map(len, batches.held_out())):,} are held out.")

    model = _starting_model(plan, tokenizer)
    run.place(model)
    held_out = HeldOutText(model, tokenizer, batches, hardware)
    start_val_loss = mean_loss(held_out.losses())[0] if start else None

    inputs = RunInputs(corpus=plan.sources, **(start.as_input() if start else {"model": None}))
    # Each turn is one update: see `Trainer.update` in training/loop.py. The body only watches.
    for step in run.train(model, tokenizer, batches, inputs):
        if step.is_time_to_show:
            run.shown_scores += held_out.show(step.number)
        if settings.snapshots and step.number in snapshot_steps(settings.snapshots, run.steps):
            run.recovery.require_finite_weights()
            model.config.pretraining_tokens = _tokens_in_all(start, run.state.tokens)
            run.write(run.save_model, f"checkpoints/snapshot-{step.number:08d}")
        interval = max(run.steps // _VALIDATIONS, 50)
        if step.number % interval == 0:
            loss = step.scores["val_sample_loss"] = held_out.sample_loss(hardware)
            log.info(f"Step {step.number:,}: loss {loss:.3f} on part of the held-out text.")
            if step.number == _VALIDATIONS_BEFORE_WARNING * interval and step.number < run.steps:
                _warn_if_stuck(loss, tokens.unigram_loss, run, f"After {step.number:,} updates the")

    losses = held_out.losses()
    val_loss, val_tokens = mean_loss(losses)
    if not math.isfinite(val_loss):
        raise RunError(f"The held-out loss is not finite after step {run.steps}, so nothing was saved. Lower --lr.")
    _warn_if_stuck(val_loss, tokens.unigram_loss, run, "The")
    rows = held_out.in_bits_and_bytes(losses)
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

    model.config.pretraining_tokens = _tokens_in_all(start, run.state.tokens)
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    return run.finish(result, lambda folder: write_text(folder / "scores-held-out.jsonl", lines))


def plan_pretraining(
    sources: Sequence[str | Path],
    preset: str | Path | None,
    tokenizer: str | Path | None,
    start: StoredModel | None,
    overrides: Mapping[str, Any],
) -> PretrainPlan:
    recipe = read_recipe(Preset, find_recipe("preset", preset or "small")).settings
    inherited = {} if start is None else _settings_of(start, recipe, keep_rate=preset is not None)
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
    if not settings.end_of_document and corpus.has_line(END_OF_TEXT):
        log.warning(
            f"Some lines hold only {END_OF_TEXT}, and are learnt as text. "
            f"To end a document at each: {command_line(['--set', f'end_of_document={END_OF_TEXT}'])}"
        )
    names = [str(Path(source).resolve() if Path(source).exists() else source) for source in sources]
    return PretrainPlan(settings, execution, hardware, start, names, corpus, start.tokenizer if start else taken)


def _check_can_continue(start: StoredModel, settings: PretrainSettings) -> None:
    name, config = start.name, start.config
    for ours, theirs in (_CONFIG_KEYS | {"vocab_size": "vocab_size"}).items():
        own = getattr(config, theirs)
        if getattr(settings, ours) not in (own, None):
            raise UsageError(f"{name} has {ours}={own}, which continued pretraining cannot change.")
    if settings.context > config.n_positions:
        raise UsageError(f"{name} has a context of {config.n_positions}, so context cannot be {settings.context}.")


def _sized(plan: PretrainPlan, earlier: RunRecord | None, overwrite: bool, given: Mapping[str, Any]) -> PretrainPlan:
    """The same command takes the choice that its run has recorded, however fast the machine is today."""
    minutes = plan.settings.minutes
    if plan.start or not minutes:
        raise UsageError("--preset auto sizes a new model to --minutes. Leave out --model, --steps and --epochs.")

    is_same = earlier and earlier.settings.get("fit_to_minutes") and earlier.settings["minutes"] == minutes
    is_replaced = overwrite and earlier and (earlier.result or earlier.fingerprints != plan.identity.fingerprints)
    if earlier and is_same and not is_replaced:
        chosen = {key: earlier.settings[key] for key in CHOSEN_KEYS}
    else:
        chosen = choose_size(plan.settings, plan.corpus.size_bytes, partial(_tokens_per_second, plan.hardware))
    settings, _ = resolve(PretrainSettings, plan.settings.model_dump(), chosen, given)
    in_words = ", ".join(f"{key}={getattr(settings, key)}" for key in CHOSEN_KEYS)
    log.info(f"Chosen for {minutes:g} minutes on this machine: {in_words}.")
    return replace(plan, settings=settings)


def _tokens_per_second(hardware: Hardware, settings: PretrainSettings) -> float:
    patience = min((settings.minutes or 0) / 5, 3)
    return pretraining_tokens_per_second(new_config(settings, settings.vocab_size), settings, hardware, patience)


def new_config(settings: PretrainSettings, vocab_size: int) -> GptcliConfig:
    shape = {theirs: getattr(settings, ours) for ours, theirs in _CONFIG_KEYS.items()}
    if settings.backbone == "lstm":
        in_proportion = 16 * max(round(2048 * settings.width / 768 / 16), 1)
        shape |= {"n_layer": 1, "lstm_units": settings.lstm_units or in_proportion, "use_cache": False}
    if settings.backbone == "stock":
        stock = nanochat_config(settings.layers, settings.width, settings.heads, settings.context)
        shape |= {"norm": "pre", "stock": stock}
    shape |= settings.model_dump(include={"dropout", "kernels"})
    return GptcliConfig(**shape, vocab_size=vocab_size, n_positions=settings.context)


def snapshot_steps(count: int, steps: int) -> list[int]:
    """Return log-spaced steps over the last two orders of magnitude of the run."""
    return sorted({max(round(step), 1) for step in np.geomspace(steps, max(steps / 100, 1), count)})


def _settings_of(start: StoredModel, recipe: Mapping[str, Any], keep_rate: bool) -> dict[str, Any]:
    config = start.config
    inherited = {ours: getattr(config, theirs) for ours, theirs in _CONFIG_KEYS.items()}
    inherited |= {"ffn_width": None, "vocab_size": config.vocab_size, "finetune_lr": config.finetune_lr}
    inherited["context"] = min(resolve(PretrainSettings, recipe, {"steps": 1})[0].context, config.n_positions)
    # The default preset's rate is tuned for a small new model, and would wreck a large trained one.
    return inherited if keep_rate else inherited | {"lr": config.finetune_lr or PAPER_FINETUNE_LR}


def _own_tokenizer(plan: PretrainPlan, run: Run) -> Tokenizer:
    """An unfinished run goes on with the tokenizer in its folder, whatever has become of the cache."""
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


def _starting_model(plan: PretrainPlan, tokenizer: Tokenizer) -> GptcliForCausalLM:
    settings = plan.settings
    torch.manual_seed(settings.seed)
    if plan.start:
        model = plan.start.language_model(dropout=settings.dropout, kernels=settings.kernels)
    else:
        model = GptcliForCausalLM(new_config(settings, tokenizer.size))
        model.transformer.start_for_pretraining()
    model.config.update(special_token_ids(tokenizer, for_task=False) | {"finetune_lr": settings.finetune_lr})
    model.config.pretraining_tokens = _tokens_in_all(plan.start, 0)
    model.generation_config = generation_config(model.config, plan.start.folder if plan.start else None)
    return model


def _tokens_in_all(start: StoredModel | None, tokens: int) -> int | None:
    before = start.config.pretraining_tokens if start else 0
    return None if before is None else before + tokens


def _warn_if_stuck(loss: float, unigram_loss: float, run: Run, opening: str) -> None:
    if loss > unigram_loss - _NEAR_UNIGRAM:
        rate = peak_rate(run.plan.settings, run.steps)
        log.warning(
            f"{opening} held-out loss is {loss:.2f}, and token frequencies alone give {unigram_loss:.2f} (the unigram "
            f"loss). The run is too short, or it is stuck: then give an --lr below {rate:.3g}, or a longer warmup."
        )
