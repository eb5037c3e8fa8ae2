"""The learning rate of each update."""

import math

from gptcli.settings import MOST_STEPS, PretrainSettings, Training

_DECAY_SHARE = 0.5  # of a hold-decay run


def length_in_steps(settings: Training, steps_per_epoch: int) -> int:
    """The shorter of `steps` and `epochs` holds, though never fewer than `least_steps` for the sake of `epochs`."""
    by_epochs = max(math.ceil(settings.epochs * steps_per_epoch), settings.least_steps) if settings.epochs else None
    return min(filter(None, [settings.steps, by_epochs]), default=MOST_STEPS + 1)


def warmup_steps(settings: Training, steps: int) -> int:
    return math.ceil(settings.warmup * steps) if settings.warmup_steps is None else settings.warmup_steps


def peak_rate(settings: Training, steps: int) -> float:
    """Return the rate that the run rises to: `lr`, unless a short warm-up lowers it."""
    return settings.lr * _peak_factor(settings, steps)


def rates_in_words(settings: Training, steps: int) -> str:
    rate = f"rate {peak_rate(settings, steps):.3g}"
    if settings.optimizer != "muon" or settings.muon_lr is None:
        return rate
    for_muon = settings.muon_lr * _peak_factor(settings, steps)
    if embedding_lr := getattr(settings, "embedding_lr", None):
        rate = f"{rate} (embeddings {embedding_lr:.3g})"
    return f"{rate} for AdamW (--lr) and {for_muon:.3g} for Muon, which moves the blocks' matrices (--set muon_lr)"


def _peak_factor(settings: Training, steps: int) -> float:
    """It is how fast the rate rises that stalls a post-norm model."""
    if not isinstance(settings, PretrainSettings) or (settings.backbone, settings.norm) != ("transformer", "post"):
        return 1.0
    return min(1.0, max(warmup_steps(settings, steps), 1) / max(settings.full_rate_warmup, 1))


def rate_factor(settings: Training, step: int, steps: int) -> float:
    """Return the share of `lr` for an update, counted from 0. No update is wasted on a rate of zero."""
    return _peak_factor(settings, steps) * _schedule(settings, step, steps)


def _schedule(settings: Training, step: int, steps: int) -> float:
    warmup = warmup_steps(settings, steps)
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / (steps - warmup)
    if settings.schedule == "cosine":
        return 0.5 * (1 + math.cos(math.pi * done))
    return 1 - done if settings.schedule == "linear" else min(1.0, (1 - done) / _DECAY_SHARE)
