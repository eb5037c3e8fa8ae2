"""The same training in stock Transformers and PEFT, used well. Prints its speed as JSON; speed.py runs it.

It takes its examples from gptcli, so that both sides train on the same tokens in the same order, and nothing else.
Without --variant, it first times one update in each of its variants, and goes on with the fastest.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch.nn.utils.rnn import pad_sequence

from gptcli.data.batching import epoch_order
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.recipe import find_task
from gptcli.data.tasks.splits import TaskData
from gptcli.runs.models import find_model
from gptcli.system.memory import keep_freed_memory

Update = Callable[[int], float]  # an update's number, to the seconds that it took


class Trainer:
    def __init__(self, model: nn.Module, options: argparse.Namespace) -> None:
        model.to(options.device).train()
        self.options = options
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, 6.25e-5, fused=True)

    def update(self, losses_of: Callable[[int], Iterator[Tensor]], step: int) -> float:
        """`losses_of` yields each micro-batch's part of the loss."""
        began, losses = time.perf_counter(), losses_of(step)
        while True:
            with torch.autocast(self.options.device, torch.bfloat16, enabled=self.options.precision == "bf16"):
                loss = next(losses, None)
            if loss is None:
                break
            loss.backward()
        norm = nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        norm.item()  # waits for the device
        return time.perf_counter() - began


def pretraining(options: argparse.Namespace) -> dict[str, Update]:
    """The variants are the exported model's class and, for the paper's model, GPT-2's, which has SDPA."""
    own = hf.AutoConfig.from_pretrained(options.model, use_cache=False)
    configs = {own.model_type: own}
    if own.model_type == "openai-gpt":
        shape = {key: getattr(own, key) for key in ("n_layer", "n_embd", "n_head", "n_positions", "vocab_size")}
        configs["gpt2"] = hf.GPT2Config(**shape, activation_function="gelu_pytorch_tanh", use_cache=False)

    def losses(model: Callable, step: int) -> Iterator[Tensor]:
        ids = torch.randint(own.vocab_size, (options.batch_size, own.max_position_embeddings), device=options.device)
        yield model(ids, labels=ids).loss

    variants = {}
    for name in [options.variant] if options.variant else configs:
        model = hf.AutoModelForCausalLM.from_config(configs[name])
        forward = torch.compile(model) if options.compile else model
        variants[name] = partial(Trainer(model, options).update, partial(losses, forward))
        variants[name](0)  # to warm up
    return variants


def finetuning(options: argparse.Namespace) -> dict[str, Update]:
    """The variants are sizes of micro-batch. Each update's examples are sorted by length, to save padding."""
    task, stored = find_task(options.task), find_model(options.model)
    examples = TaskData.locate(task, options.data).split("train", options.steps * options.batch_size).examples
    tokenizer = stored.tokenizer.with_task_tokens()
    inputs = Inputs(examples, task.format, tokenizer, 512)

    config = hf.AutoConfig.from_pretrained(stored.folder, use_cache=False)
    if config.model_type == "gpt2":
        config.activation_function = "gelu_pytorch_tanh"  # the same function, in one kernel
    lm = hf.AutoModelForCausalLM.from_pretrained(stored.folder, config=config, dtype=torch.float32)
    lm.resize_token_embeddings(max(tokenizer.size, config.vocab_size), mean_resizing=False)
    if options.lora:
        from peft import LoraConfig, inject_adapter_in_model

        inject_adapter_in_model(LoraConfig(r=options.lora, target_modules="all-linear"), lm)
    head = nn.Linear(config.hidden_size, len(task.labels) or 1, bias=False)

    def micro_batch_loss(ids: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        hidden = lm.base_model(ids, attention_mask=mask).last_hidden_state
        logits = lm.get_output_embeddings()(hidden[:, :-1])
        by_token = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none").view(len(ids), -1)
        language = ((by_token * mask[:, 1:]).sum(1) / mask[:, 1:].sum(1)).mean()
        vectors = F.dropout(hidden[torch.arange(len(ids)), mask.sum(1) - 1], 0.1).unflatten(0, (len(labels), -1))
        scores = head(vectors.sum(1)) if task.labels else head(vectors)[..., 0]
        return F.cross_entropy(scores, labels) + 0.5 * language

    loss_of = torch.compile(micro_batch_loss, dynamic=True) if options.compile else micro_batch_loss

    def losses(size: int, step: int) -> Iterator[Tensor]:
        numbers = epoch_order(len(examples), 0, 0).reshape(options.steps, -1)[step].tolist()
        numbers.sort(key=lambda number: max(map(len, inputs.sequences(number))))
        for start in range(0, len(numbers), size):
            some = numbers[start : start + size]
            sequences = [torch.from_numpy(ids) for number in some for ids in inputs.sequences(number)]
            ids, mask = (pad_sequence(rows, True) for rows in (sequences, list(map(torch.ones_like, sequences))))
            labels = torch.tensor([examples[number].label for number in some])
            yield loss_of(*(tensor.to(options.device) for tensor in (ids, mask, labels))) * len(some) / len(numbers)

    return by_micro_batch(Trainer(nn.ModuleList([lm, head]), options), losses, options)


def classifier(options: argparse.Namespace) -> dict[str, Update]:
    """The default classifier: the same prompt, kept layers and LoRA layers as the gptcli run `options.run`."""
    from peft import LoraConfig, inject_adapter_in_model

    run = find_model(options.run)
    settings, examples = run.run.settings, run.examples().examples["train"]
    inputs = Inputs(examples, "classification", run.tokenizer, run.max_length)
    shape = {"num_hidden_layers": settings["keep_layers"], "use_cache": False, "dtype": torch.float32}
    model = hf.AutoModel.from_pretrained(find_model(run.run.inputs.model).folder, **shape)
    linear = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    tuned = [name for name in linear if int(name.split(".")[1]) >= settings["freeze_layers"]]
    inject_adapter_in_model(LoraConfig(r=settings["lora"], target_modules=tuned), model)
    head = nn.Linear(model.config.hidden_size, len(run.task.labels), bias=False)

    def losses(size: int, step: int) -> Iterator[Tensor]:
        numbers = epoch_order(len(examples), 0, 0).reshape(options.steps, -1)[step].tolist()
        numbers.sort(key=lambda number: len(inputs.sequences(number)[0]))
        for start in range(0, len(numbers), size):
            some = numbers[start : start + size]
            sequences = [torch.from_numpy(inputs.sequences(number)[0]) for number in some]
            hidden = model(pad_sequence(sequences, True).to(options.device)).last_hidden_state  # padded on the right
            scores = head(hidden[torch.arange(len(some)), [len(ids) - 1 for ids in sequences]])
            labels = torch.tensor([examples[number].label for number in some], device=options.device)
            yield F.cross_entropy(scores, labels) * len(some) / len(numbers)

    return by_micro_batch(Trainer(nn.ModuleList([model, head]), options), losses, options)


def by_micro_batch(trainer: Trainer, losses: Callable, options: argparse.Namespace) -> dict[str, Update]:
    sizes = [int(options.variant)] if options.variant else [options.batch_size // parts for parts in (4, 2, 1)]
    variants = {str(size): partial(trainer.update, partial(losses, size)) for size in sizes}
    variants[str(sizes[0])](0)  # to warm up
    return variants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("task", "data", "model", "run", "variant", "precision", "device"):
        parser.add_argument(f"--{name}")
    for name in ("steps", "batch-size", "lora"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    keep_freed_memory()  # gptcli's allocator settings, which any program could use
    # Without this, subnormal gradients make some updates four times as slow on a Xeon. Later threads inherit it.
    torch.set_flush_denormal(True)
    if options.device == "cuda":
        torch.set_float32_matmul_precision("high")

    variants = (classifier if options.run else finetuning if options.task else pretraining)(options)
    variant = options.variant or min(variants, key=lambda name: variants[name](1))
    update, seconds = variants[variant], 0.0
    for step in range(1, options.steps):
        graphs = counters["stats"]["unique_graphs"]
        taken = update(step)
        # A new shape may compile again. A long run would not notice that cost, so the update is timed afresh.
        seconds += taken if counters["stats"]["unique_graphs"] == graphs else update(step)
    peak = torch.cuda.max_memory_allocated() if options.device == "cuda" else None
    speed = options.batch_size * (options.steps - 1) / seconds
    print(json.dumps({"examples_per_second": speed, "variant": variant, "peak_gpu_bytes": peak}))


if __name__ == "__main__":
    main()
