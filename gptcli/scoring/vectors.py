"""What a task model's head would read for each example. The same pass keeps what frozen layers give."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from gptcli.data.tasks.batches import FrozenStates, sizes_of, task_batch
from gptcli.data.tasks.inputs import Inputs
from gptcli.scoring.batched import score_in_batches
from gptcli.scoring.predictions import Predictor
from gptcli.settings import FinetuneSettings

_MOST_FROZEN_BYTES = 2**31


class TrainingTexts:
    """Reads the training examples without training on them."""

    def __init__(self, predictor: Predictor, inputs: Inputs, settings: FinetuneSettings | None = None) -> None:
        self.model, self.predictor, self.inputs = predictor.model, predictor, inputs
        self._frozen: FrozenStates | None = None
        self._layers_to_keep = _layers_that_repeat(predictor, inputs, settings) if settings else 0

    def frozen_states(self) -> FrozenStates | None:
        if self._frozen is None and self._layers_to_keep:
            self.vectors()
        return self._frozen

    def vectors(self) -> list[Tensor]:
        """Return each example's pooled vectors, (its sequences, width)."""
        keeps_frozen = self._frozen is None and self._layers_to_keep > 0
        sizes = sizes_of(self.inputs, range(len(self.inputs)), self.model.transformer.can_share_prefixes)
        found = score_in_batches(
            self.model, sizes, partial(self._read, keeps_frozen), self.predictor.hardware, "Reading"
        )
        if keeps_frozen:
            self._frozen = FrozenStates(self._layers_to_keep, [states for _, states in found])
        return [vectors for vectors, _ in found]

    def _read(self, keeps_frozen: bool, numbers: Sequence[int]) -> list[tuple[Tensor, list[Tensor]]]:
        backbone, outputs = self.model.transformer, list[Tensor]()
        batch, paths = task_batch(self.inputs, numbers, backbone.can_share_prefixes)
        counts = (batch.places.amax(dim=-1) >= 0).sum(dim=1).tolist()
        if self._frozen:
            batch = self._frozen.added_to(batch, numbers, paths)
        batch = batch.to(self.predictor.hardware.device)

        last_frozen = backbone.blocks[self._layers_to_keep - 1]
        with last_frozen.register_forward_hook(lambda block, given, output: outputs.append(output)):
            vectors = self.model.pool(self.model.hidden_states_of(batch), batch.places).float().cpu()
        states = outputs[0].flatten(0, -2).cpu() if keeps_frozen else None
        by_sequence = iter([] if states is None else [states[path] for path in paths])
        return [
            (some[:count], [next(by_sequence) for _ in range(count if keeps_frozen else 0)])
            for some, count in zip(vectors, counts, strict=True)
        ]


def _layers_that_repeat(predictor: Predictor, inputs: Inputs, settings: FinetuneSettings) -> int:
    """Return how many layers give the same for a text in every epoch, if that fits in memory."""
    model = predictor.model
    trains_task_tokens = settings.lora and settings.method == "paper"
    if not settings.freeze_layers or settings.dropout or trains_task_tokens or not model.transformer.can_share_prefixes:
        return 0
    tokens = sum(sizes_of(inputs, range(len(inputs)), share_prefixes=False))
    fits = 4 * tokens * model.config.n_embd <= _MOST_FROZEN_BYTES
    return min(settings.freeze_layers, model.config.n_layer - 1) if fits else 0  # the last skips most tokens anyway
