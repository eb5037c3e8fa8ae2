"""Extract features: the vector that the head reads for each example, and the output of the frozen layers."""

import hashlib
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError

import torch
from torch import Tensor

from gptcli.data.tasks.batches import FrozenStates, sizes_of, task_batch
from gptcli.data.tasks.inputs import Inputs
from gptcli.scoring.batched import score_in_batches
from gptcli.scoring.predictions import Predictor
from gptcli.settings import FinetuneSettings
from gptcli.system.files import replacing
from gptcli.system.memory import available_bytes

log = logging.getLogger(__name__)

Features = tuple[Tensor, list[Tensor]]  # an example's pooled vectors, and the frozen layers' output for each sequence
_MAX_FROZEN_BYTES = 2**31
_EXAMPLES_PER_FILE = 2048


class FeatureExtractor:
    """Runs the model over the examples once, without training it.

    With a `cache` folder, which must belong to this model alone, features are saved as they are computed. A resumed
    run, the folds of a run and the next round of `review` then compute only what is missing.
    """

    def __init__(
        self, predictor: Predictor, inputs: Inputs, settings: FinetuneSettings | None = None, cache: Path | None = None
    ) -> None:
        self.model, self.hardware, self.inputs = predictor.model, predictor.hardware, inputs
        self._frozen_layers = _layers_to_cache(predictor, inputs, settings) if settings else 0
        self._cache = cache and cache / f"{self.hardware.precision}-{self._frozen_layers}"

    def frozen_states(self) -> FrozenStates | None:
        layers = self._frozen_layers
        return FrozenStates(layers, [states for _, states in self._features]) if layers else None

    def vectors(self) -> list[Tensor]:
        """Return each example's pooled vectors, (its sequences, width)."""
        return [vectors for vectors, _ in self._features]

    @cached_property
    def _features(self) -> list[Features]:
        keys = [_key(self.inputs, number) for number in range(len(self.inputs))]
        known = self._read_cache(set(keys))
        by_process = self.hardware.gather([number for number, key in enumerate(keys) if key not in known])
        missing = sorted({number for numbers in by_process for number in numbers})
        for start in range(0, len(missing), _EXAMPLES_PER_FILE):
            chunk = missing[start : start + _EXAMPLES_PER_FILE]
            part = f" ({start + len(chunk):,} of {len(missing):,})" if len(missing) > len(chunk) else ""
            found = dict(zip((keys[number] for number in chunk), self._compute(chunk, part), strict=True))
            known |= found
            if self._cache and self.hardware.is_main:
                self._write_cache(found, self._cache / f"{keys[chunk[0]]}.pt")
        return [known[key] for key in keys]

    def _compute(self, chunk: list[int], part: str) -> list[Features]:
        sizes = sizes_of(self.inputs, chunk, self.model.transformer.can_share_prefixes)
        title = f"Computing features{part}" if self._cache else None
        return score_in_batches(self.model, sizes, lambda at: self._run([chunk[n] for n in at]), self.hardware, title)

    def _run(self, numbers: Sequence[int]) -> list[Features]:
        backbone, outputs = self.model.transformer, list[Tensor]()
        batch, paths = task_batch(self.inputs, numbers, backbone.can_share_prefixes)
        counts = (batch.indices.amax(dim=-1) >= 0).sum(dim=1).tolist()
        batch = batch.to(self.hardware.device)

        last_frozen = backbone.blocks[self._frozen_layers - 1]
        with last_frozen.register_forward_hook(lambda block, given, output: outputs.append(output)):
            vectors = self.model.pool(self.model.hidden_states_of(batch), batch.indices).float().cpu()
        states = outputs[0].flatten(0, -2).cpu() if self._frozen_layers else None
        by_sequence = iter([] if states is None else [states[path] for path in paths])
        # A view would take the storage of its whole batch along when it is pickled for another process.
        return [
            (some[:count].clone(), [next(by_sequence) for _ in range(count if self._frozen_layers else 0)])
            for some, count in zip(vectors, counts, strict=True)
        ]

    def _read_cache(self, wanted: set[str]) -> dict[str, Features]:
        known: dict[str, Features] = {}
        for path in sorted(self._cache.glob("[!.]*.pt")) if self._cache else ():
            try:
                known |= {key: found for key, found in torch.load(path, weights_only=True).items() if key in wanted}
            except (OSError, RuntimeError, EOFError, UnpicklingError):
                log.debug(f"{path} is damaged, so its features are computed again.")
        return known

    def _write_cache(self, features: dict[str, Features], path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as scratch:
                torch.save(features, scratch)
        except (OSError, RuntimeError):
            log.debug(f"Cannot write {path}, so its features will be computed again.")


def _key(inputs: Inputs, number: int) -> str:
    return hashlib.blake2b(
        repr([ids.tolist() for ids in inputs.sequences(number)]).encode(), digest_size=16
    ).hexdigest()


def _layers_to_cache(predictor: Predictor, inputs: Inputs, settings: FinetuneSettings) -> int:
    """Return how many layers give the same output for a text in every epoch, or 0 if that does not fit in memory."""
    model = predictor.model
    trains_task_tokens = settings.lora and not model.config.prompt
    if not settings.freeze_layers or settings.dropout or trains_task_tokens or not model.transformer.can_share_prefixes:
        return 0
    tokens = sum(sizes_of(inputs, range(len(inputs)), share_prefixes=False))
    room = min(_MAX_FROZEN_BYTES, *predictor.hardware.gather(available_bytes(torch.device("cpu")) // 4))
    fits = 4 * tokens * model.config.n_embd <= room
    return min(settings.freeze_layers, model.config.n_layer - 1) if fits else 0  # the last skips most tokens anyway
