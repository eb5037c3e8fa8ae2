"""Validation during pretraining: the loss on the held-out text, and sample continuations of it."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from gptcli.data.corpus.batches import TextBatches
from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import RunError
from gptcli.model import GptcliForCausalLM
from gptcli.scoring.likelihood import Span, mean_loss, window_losses
from gptcli.scoring.sampling import Sampling, sample
from gptcli.system.hardware import Hardware

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeldOutText:
    model: GptcliForCausalLM
    tokenizer: Tokenizer
    batches: TextBatches
    hardware: Hardware

    def losses(self) -> list[tuple[Span, float]]:
        return self._losses_of(self.batches.held_out(), self.hardware, "Validating")

    def sample_loss(self, hardware: Hardware) -> float:
        """Return the loss on a fixed sample of the held-out text, which costs at most half a training step."""
        stripes = self.batches.held_out()
        some = stripes[:: math.ceil(len(stripes) / (1.5 * self.batches.batch_size))]
        return mean_loss(self._losses_of([stripe[: self.batches.context + 1] for stripe in some], hardware, None))[0]

    def _losses_of(self, texts: list[np.ndarray], hardware: Hardware, title: str | None) -> list[tuple[Span, float]]:
        context = self.batches.context
        return window_losses(self.model, texts, context, context, hardware, title, self.batches.opening)

    def bits_and_bytes(self, losses: list[tuple[Span, float]]) -> list[dict[str, float]]:
        """Return each window's loss in bits and its size in bytes. Bits per byte are comparable between tokenizers."""
        rows, marks = [], (self.tokenizer.end_of_text_id, *self.batches.opening)  # these have no bytes
        for span, nats in losses:
            ids = [token for token in span.ids[-span.scored :].tolist() if token not in marks]
            rows.append({"bytes": len(self.tokenizer.decode(ids).encode()), "bits": nats / math.log(2)})
        return rows

    def continuation(self, tokens: int) -> str:
        stripes = self.batches.held_out()
        prompt = stripes[len(stripes) // 2][:4].tolist()
        new = sample(self.model, self.tokenizer, prompt, Sampling(max_new_tokens=tokens), self.hardware)
        return self.tokenizer.decode(prompt + new)

    def show(self, step: int) -> list[dict[str, float]]:
        """Log the current held-out loss with a sample, and return the point to plot."""
        points = []
        self.model.eval()
        with suppress(RuntimeError, RunError):  # such as weights that diverge, which training then reports
            loss, text = self.sample_loss(self.hardware.alone()), " ".join(self.continuation(24).split())
            log.info(f"Step {step:,}: loss {loss:.3f} on part of the held-out text. Sample: {text}")
            points.append({"step": step, "val_sample_loss": loss})
        self.model.train()
        return points
