"""Score items in micro-batches of similar length, divided among the processes."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from threading import RLock
from typing import TypeVar

import torch

from gptcli.data.batching import MicroBatcher
from gptcli.errors import RunError
from gptcli.model import GptcliForCausalLM
from gptcli.model.fast.lm_loss import weights_unchanged
from gptcli.model.heads import TaskModel
from gptcli.scoring.precision import suited_to
from gptcli.system import progress
from gptcli.system.hardware import Hardware
from gptcli.system.memory import is_out_of_memory

T = TypeVar("T")
_CPU_TOKENS, _GPU_TOKENS = 2048, 32768
_one_at_a_time = RLock()  # a pass swaps parts of the model for its batch, so threads must take turns


def score_in_batches(
    model: GptcliForCausalLM | TaskModel,
    sizes: Sequence[int],
    score: Callable[[list[int]], Sequence[T]],
    hardware: Hardware,
    title: str | None,
) -> list[T]:
    """Return `score`'s result for every item, in order. `score` takes item numbers; `sizes` are the items' tokens."""
    with _one_at_a_time:
        hardware = suited_to(model.transformer, hardware)
    order = sorted(range(len(sizes)), key=lambda number: -sizes[number])
    budget = _GPU_TOKENS if hardware.device.type == "cuda" else _CPU_TOKENS
    results: dict[int, T] = {}
    was_training = model.training
    model.eval()
    tracking = progress.track(title, sum(sizes)) if title else nullcontext(lambda done, status: None)
    with _one_at_a_time, torch.no_grad(), weights_unchanged(hardware.device), hardware.autocast(), tracking as advance:
        done = 0
        for numbers in MicroBatcher(budget, hardware.rank, hardware.processes).cut(order, [sizes[n] for n in order]):
            results.update(zip(numbers, _score_what_fits(score, numbers), strict=True))
            done += hardware.processes * sum(sizes[number] for number in numbers)
            advance(done, "")
    model.train(was_training)
    for others in hardware.gather(results):
        results.update(others)
    return [results[number] for number in range(len(sizes))]


def _score_what_fits(score: Callable[[list[int]], Sequence[T]], numbers: list[int]) -> Sequence[T]:
    try:
        return score(numbers)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    if len(numbers) == 1:
        raise RunError("Out of memory while scoring one example. Lower max_length or --context, or use --device cpu.")
    half = len(numbers) // 2
    return [*_score_what_fits(score, numbers[:half]), *_score_what_fits(score, numbers[half:])]
