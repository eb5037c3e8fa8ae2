"""The length of a run, and its learning-rate schedule."""

import math

from gptcli.settings import MAX_STEPS, PretrainSettings, Training

_DECAY_FRACTION = 0.5  # of a hold-decay run


def length_in_steps(settings: Training, steps_per_epoch: int) -> int:
    """Return the run's length: the shorter of `steps` and `epochs`, with epochs extended to `least_steps`."""
    by_epochs = max(math.ceil(settings.epochs * steps_per_epoch), settings.least_steps) if settings.epochs else None
    return min(filter(None, [settings.steps, by_epochs]), default=MAX_STEPS + 1)


def warmup_steps(settings: Training, steps: int) -> int:
    return math.ceil(settings.warmup * steps) if settings.warmup_steps is None else settings.warmup_steps


def peak_rate(settings: Training, steps: int) -> float:
    """Return the peak learning rate: `lr`, unless a short warm-up lowers it."""
    return settings.lr * _peak_factor(settings, steps)


def format_learning_rates(settings: Training, steps: int) -> str:
    rate = f"learning rate {peak_rate(settings, steps):.3g}"
    if settings.optimizer != "muon" or settings.muon_lr is None:
        return rate
    for_muon = settings.muon_lr * _peak_factor(settings, steps)
    if embedding_lr := getattr(settings, "embedding_lr", None):
        rate = f"{rate} (embeddings {embedding_lr:.3g})"
    return f"{rate} for AdamW (--lr) and {for_muon:.3g} for Muon, which trains the blocks' matrices (--set muon_lr)"


def _peak_factor(settings: Training, steps: int) -> float:
    """Lower the peak of a post-norm model with a short warm-up, as a fast-rising learning rate stalls it."""
    if not isinstance(settings, PretrainSettings) or (settings.backbone, settings.norm) != ("transformer", "post"):
        return 1.0
    return min(1.0, max(warmup_steps(settings, steps), 1) / max(settings.full_rate_warmup, 1))


def rate_factor(settings: Training, step: int, steps: int) -> float:
    """Return the fraction of `lr` for a step, counted from 0. No step is wasted on a learning rate of zero."""
    peak, warmup = _peak_factor(settings, steps), warmup_steps(settings, steps)
    if step < warmup:
        return peak * ((step + 1) / warmup)
    done = (step - warmup) / (steps - warmup)
    if settings.schedule == "cosine":
        return peak * (0.5 * (1 + math.cos(math.pi * done)))
    return peak * (1 - done if settings.schedule == "linear" else min(1.0, (1 - done) / _DECAY_FRACTION))
