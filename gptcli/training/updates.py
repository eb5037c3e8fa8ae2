"""Until studies/estimate.py calls `seconds_per_update`."""

from typing import Any

from gptcli.settings import Execution
from gptcli.training.loop import open_trainer


def open_updates(model: Any, source: Any, settings: Any, hardware: Any, budget: int) -> Any:
    return open_trainer(model, source, settings, hardware, Execution(micro_batch_tokens=budget))
