"""Estimate how long a run takes, from its FLOPs and this machine's speed at matrix products. No model is run."""

import math

from gptcli.model import GptcliConfig
from gptcli.settings import FinetuneSettings
from gptcli.system.hardware import Hardware
from gptcli.training import cost
from gptcli.training.schedule import length_in_steps


class Estimator:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware, self._peak_flops = hardware, cost.matmul_flops_per_second(hardware)

    def forward_seconds(self, config: GptcliConfig, tokens: float, predicts_tokens: bool) -> float:
        """Return the time of one forward pass over a sequence. Training on it takes three times as long."""
        flops = tokens * cost.forward_flops(config, tokens, predicts_tokens)
        return flops / (cost.rough_share_of_peak(config, self._hardware) * self._peak_flops)

    def finetuning_seconds(
        self, config: GptcliConfig, settings: FinetuneSettings, tokens: float, train_examples: int, scored_examples: int
    ) -> float:
        """Return the time to train and to score, where an example has `tokens` tokens on average."""
        steps = length_in_steps(settings, math.ceil(train_examples / settings.batch_size))
        kept = (settings.keep_layers or config.n_layer) / config.n_layer
        trained = kept - (settings.freeze_layers or 0) / config.n_layer
        backward = 1 if settings.lora else 2  # frozen matrices get no gradient
        passes = steps * min(settings.batch_size, train_examples) * trained * (1 + backward)
        if settings.prompt:
            passes += train_examples * kept  # to initialise the head
        passes *= settings.folds or 1  # with the last run on all rows, the folds add up to that many whole runs
        training = passes * self.forward_seconds(config, tokens, settings.lm_coef > 0)
        return training + scored_examples * kept * self.forward_seconds(config, tokens, False)
