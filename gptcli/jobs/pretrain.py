"""Pretrain a language model on a corpus (paper, section 3.1)."""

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
from gptcli.jobs.generate import Sampling, sample
from gptcli.jobs.sizing import CHOSEN_KEYS, choose_size, say_what_was_chosen
from gptcli.model import GptcliConfig, GptcliForCausalLM
from gptcli.model.stock_decoder import StockDecoder
from gptcli.model.weights.decoder_config import nanochat_config
from gptcli.records import Preset, as_list, find_recipe, read_recipe
from gptcli.results import PretrainResult
from gptcli.runs.configs import count_parameters
from gptcli.runs.logbook import draw_losses, read_log
from gptcli.runs.models import StoredModel, find_start, find_tokenizer, refuse_writing_over
from gptcli.runs.record import Identity, RunInputs, RunRecord, read_run
from gptcli.runs.saving import generation_config, run_card, save_all_but_weights, save_model, special_token_ids
from gptcli.scoring.likelihood import perplexity, text_loss
from gptcli.settings import PAPER_FINETUNE_LR, PRETRAIN_OUT, Execution, PretrainSettings, resolve
from gptcli.system.hardware import Hardware
from gptcli.system.memory import BYTES_TO_TRAIN, require_memory
from gptcli.training.cost import pretraining_tokens_per_second
from gptcli.training.loop import Loop
from gptcli.training.run import Hooks, Run, open_run
from gptcli.training.schedule import peak_rate, rates_in_words

log = logging.getLogger(__name__)

_CONFIG_KEYS = {"layers": "n_layer", "width": "n_embd", "heads": "n_head", "norm": "norm", "backbone": "backbone"}
_NEAR_UNIGRAM = 0.25  # nats
_VALIDATIONS = 10


@dataclass(frozen=True)
class PretrainPlan:
    """A run whose inputs are found and checked, before any slow step."""

    sources: list[str]
    corpus: Corpus
    settings: PretrainSettings
    execution: Execution
    hardware: Hardware
    start: StoredModel | None
    tokenizer: Tokenizer | None  # None: learn one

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
    out, device = Path(out), Hardware(settings.get("device", "auto")).device
    plan_from = partial(plan_pretraining, as_list(corpus), preset, tokenizer, overrides=settings)
    start = None if model is None else find_start(model, out, overwrite, device, lambda one: plan_from(one).identity)
    plan = plan_from(start)
    if plan.settings.fit_to_minutes:
        plan = _sized(plan, read_run(out), overwrite, settings)
    return run_pretraining(plan, out, overwrite)


def _sized(plan: PretrainPlan, earlier: RunRecord | None, overwrite: bool, given: Mapping[str, Any]) -> PretrainPlan:
    """The same command takes the choice that its run has recorded, however fast the machine is today."""
    minutes = plan.settings.minutes
    if plan.start or not minutes:
        raise UsageError("--preset auto sizes a new model to --minutes. Leave out --model, --steps and --epochs.")

    def speed_of(trial: PretrainSettings) -> float:
        config = new_config(trial, trial.vocab_size)
        return pretraining_tokens_per_second(config, trial, plan.hardware, patience_seconds=min(minutes / 5, 3))

    is_same = earlier and earlier.settings.get("fit_to_minutes") and earlier.settings["minutes"] == minutes
    is_replaced = overwrite and earlier and (earlier.result or earlier.fingerprints != plan.identity.fingerprints)
    if earlier and is_same and not is_replaced:
        chosen = {key: earlier.settings[key] for key in CHOSEN_KEYS}
    else:
        chosen = choose_size(plan.settings, plan.corpus.size_bytes, speed_of)
    settings, _ = resolve(PretrainSettings, plan.settings.model_dump(), chosen, given)
    say_what_was_chosen(settings)
    return replace(plan, settings=settings)


def plan_pretraining(
    sources: Sequence[str | Path],
    preset: str | Path | None,
    tokenizer: str | Path | None,
    start: StoredModel | None,
    overrides: Mapping[str, Any],
) -> PretrainPlan:
    recipe = read_recipe(Preset, find_recipe("preset", preset or "small")).settings
    model = start and start.name
    inherited = {} if start is None else _settings_of(start, recipe, keep_rate=preset is not None)
    settings, execution = resolve(PretrainSettings, recipe, inherited, overrides)
    for key in ("layers", "width", "heads", "norm", "backbone", "vocab_size") if start else ():
        if getattr(settings, key) != inherited[key]:
            raise UsageError(f"{model} has {key}={inherited[key]}, which continued pretraining cannot change.")
    if start and settings.context > start.config.n_positions:
        raise UsageError(
            f"{model} has a context of {start.config.n_positions}, so context cannot be {settings.context}."
        )
    taken = None if tokenizer is None else find_tokenizer(tokenizer)
    if start and taken and taken.fingerprint != start.tokenizer.fingerprint:
        raise UsageError(
            f"The tokenizer {tokenizer} is not the one that {model} was trained with. Leave out --tokenizer."
        )
    hardware = Hardware(execution.device, execution.precision)
    how = settings.model_dump(include={"text_column", "unwrap", "end_of_document", "max_tokens"})
    corpus = hardware.on_main(lambda: find_corpus(sources, reading=settings.reading, **how))
    if not settings.end_of_document and corpus.has_line(END_OF_TEXT):
        log.warning(
            f"Some lines hold only {END_OF_TEXT}, and are learnt as text. "
            f"To end a document at each: --set 'end_of_document={END_OF_TEXT}'"
        )
    names = [str(Path(source).resolve() if Path(source).exists() else source) for source in sources]
    return PretrainPlan(names, corpus, settings, execution, hardware, start, start.tokenizer if start else taken)


def run_pretraining(plan: PretrainPlan, out: Path, overwrite: bool = False) -> PretrainResult:
    settings = plan.settings
    if plan.start:
        refuse_writing_over(plan.start, out)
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
    with open_run(out, plan.identity, plan.execution, plan.hardware, overwrite) as run:
        return run.complete(PretrainResult, lambda: _train(plan, run))


def new_config(settings: PretrainSettings, vocab_size: int) -> GptcliConfig:
    shape = {theirs: getattr(settings, ours) for ours, theirs in _CONFIG_KEYS.items()}
    if settings.backbone == "lstm":
        in_proportion = 16 * max(round(2048 * settings.width / 768 / 16), 1)
        shape |= {"n_layer": 1, "lstm_units": settings.lstm_units or in_proportion, "use_cache": False}
    if settings.backbone == "stock":
        stock = nanochat_config(settings.layers, settings.width, settings.heads, settings.context)
        shape |= {"norm": "pre", "stock": stock}
    return GptcliConfig(**shape, vocab_size=vocab_size, n_positions=settings.context, dropout=settings.dropout)


def snapshot_steps(count: int, steps: int) -> list[int]:
    """Return log-spaced steps over the last two orders of magnitude of the run."""
    return sorted({max(round(step), 1) for step in np.geomspace(steps, max(steps / 100, 1), count)})


def _settings_of(start: StoredModel, recipe: Mapping[str, Any], keep_rate: bool) -> dict[str, Any]:
    config = start.config
    inherited = {ours: getattr(config, theirs) for ours, theirs in _CONFIG_KEYS.items()}
    inherited |= {"vocab_size": config.vocab_size, "finetune_lr": config.finetune_lr}
    inherited["context"] = min(resolve(PretrainSettings, recipe, {"steps": 1})[0].context, config.n_positions)
    # The default preset's rate is tuned for a small new model, and would wreck a large trained one.
    return inherited if keep_rate else inherited | {"lr": config.finetune_lr or PAPER_FINETUNE_LR}


def _train(plan: PretrainPlan, run: Run) -> PretrainResult:
    settings, hardware, out = plan.settings, plan.hardware, run.folder.path
    tokenizer = plan.tokenizer or hardware.on_main(lambda: _own_tokenizer(plan, run))
    hardware.on_main(lambda: len(tokenise(plan.corpus, tokenizer).ids))
    tokens = tokenise(plan.corpus, tokenizer)  # the others find it cached, unless their node has a disk of its own
    ids = tokens.ids[: settings.max_tokens]
    batches = TextBatches(ids, settings.context, settings.val_share, settings.batch_size, settings.seed)
    held_out = batches.held_out()
    log.info(f"Corpus: {len(ids):,} tokens, of which {sum(map(len, held_out)):,} are held out.")
    model = _starting_model(plan, tokenizer)
    tokens_before = plan.start.config.pretraining_tokens if plan.start else 0
    model.config.pretraining_tokens = tokens_before
    prompt = [int(token) for token in held_out[len(held_out) // 2][:4]]
    looks: list[dict[str, Any]] = []  # held-out losses that were taken by the clock, and so are not in the log

    def save(tokens_seen: int, folder: Path) -> None:
        model.config.pretraining_tokens = None if tokens_before is None else tokens_before + tokens_seen
        save_model(model, tokenizer, folder, model.config.n_positions)

    def held_out_loss(hardware: Hardware) -> float:
        """Of a fixed sample, which costs no more than half an update."""
        stripes = held_out[:: math.ceil(len(held_out) / (1.5 * settings.batch_size))]
        texts = [stripe[: settings.context + 1] for stripe in stripes]
        return text_loss(model, texts, settings.context, settings.context, hardware)[0]

    def sample_text(tokens: int) -> str:
        return tokenizer.decode(prompt + sample(model, tokenizer, prompt, Sampling(max_new_tokens=tokens), hardware))

    def show_progress(step: int) -> None:
        model.eval()
        loss, text = held_out_loss(hardware.alone()), " ".join(sample_text(24).split())
        looks.append({"step": step, "val_sample_loss": loss})
        log.info(f"Step {step:,}: held-out loss {loss:.3f}. Sample: {text}")

    def draw(path: Path) -> None:
        draw_losses(read_log(out) + looks, "Pretraining", path)

    def after_update(loop: Loop) -> dict[str, float]:
        step = loop.state.step
        if settings.snapshots and step in snapshot_steps(settings.snapshots, loop.steps):
            loop.require_finite_weights()
            run.write(partial(save, loop.state.tokens), f"checkpoints/snapshot-{step:08d}")
        interval = max(loop.steps // _VALIDATIONS, 50)
        if step % interval:
            return {}
        loss = held_out_loss(hardware)
        log.info(f"Step {step:,}: held-out loss {loss:.3f}.")
        if step == 4 * interval and step < loop.steps:
            _warn_if_stuck(loss, tokens.unigram_loss, peak_rate(settings, loop.steps), f"After {step:,} updates the")
        return {"val_sample_loss": loss}

    def write_all_but_weights(folder: Path) -> None:
        save_all_but_weights(model, tokenizer, folder, model.config.n_positions)

    start, hooks = plan.start, Hooks(after_update, write_all_but_weights, draw, show_progress)
    step = start.unfinished.step if start and start.unfinished else None
    facts = {"inputs": RunInputs(corpus=plan.sources, model=start.name if start else None, model_step=step)}
    state = run.train(model, batches, settings, hooks, start, **facts, tokenizer_fingerprint=tokenizer.fingerprint)

    val_loss, val_tokens = text_loss(model, held_out, settings.context, settings.context, hardware, "Validating")
    if not math.isfinite(val_loss):
        raise RunError(f"The held-out loss is not finite after step {state.step}, so nothing was saved. Lower --lr.")
    _warn_if_stuck(val_loss, tokens.unigram_loss, peak_rate(settings, state.step), "The")
    result = PretrainResult(
        out=str(out),
        steps=state.step,
        parameters=model.num_parameters(),
        tokens=state.tokens,
        tokens_per_second=state.per_second(state.timed_tokens),
        train_loss=state.train_loss,
        val_loss=val_loss,
        val_perplexity=perplexity(val_loss),
        val_tokens=val_tokens,
        unigram_loss=tokens.unigram_loss,
        skipped_updates=state.skipped_updates,
        sample=sample_text(60).strip(),
    )

    def write_results(folder: Path) -> None:
        if plan.execution.save_weights:
            save(state.tokens, folder)
        draw(folder / "loss.png")
        card = run_card(model.config, result, settings, rates_in_words(settings, state.step))
        (folder / "README.md").write_text(card, encoding="utf-8")

    run.write(write_results)
    return result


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
    torch.manual_seed(plan.settings.seed)
    if plan.start:
        model = plan.start.language_model(dropout=plan.settings.dropout)
    else:
        model = GptcliForCausalLM(new_config(plan.settings, tokenizer.size))
        if isinstance(model.transformer, StockDecoder):
            model.transformer.start_for_quick_learning()
    model.config.update(special_token_ids(tokenizer, for_task=False) | {"finetune_lr": plan.settings.finetune_lr})
    model.generation_config = generation_config(model.config)
    return model


def _warn_if_stuck(loss: float, unigram_loss: float, rate: float, opening: str) -> None:
    if loss > unigram_loss - _NEAR_UNIGRAM:
        log.warning(
            f"{opening} held-out loss is {loss:.2f}, and token frequencies alone give {unigram_loss:.2f} (the unigram "
            f"loss). The run is too short, or it is stuck: then give an --lr below {rate:.3g}, or a longer warmup."
        )
