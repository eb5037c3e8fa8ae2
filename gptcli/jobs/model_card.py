"""The README.md of a run folder or an export."""

import html
import re
from typing import Any

from gptcli.model import GptcliConfig
from gptcli.results import FinetuneResult, PretrainResult, Score, format_metric
from gptcli.settings import Training
from gptcli.training.optimizer import peak_rate

_PAPER = 'Radford et al. (2018), "Improving Language Understanding by Generative Pre-Training"'


def markdown_text(text: str) -> str:
    """Make users' text safe inside a Markdown line or table cell."""
    return re.sub(r"([\\`*\[\]|$~]|(?<!\w)_|_(?!\w))", r"\\\1", html.escape(" ".join(text.split()), quote=False))


def card(config: GptcliConfig, facts: str, usage: str) -> str:
    is_classifier = config.task_format is not None
    if config.backbone == "lstm":
        shape = f"An LSTM of {config.lstm_units:,} units"
    else:
        shape = f"A {config.norm}-norm Transformer decoder of {config.n_layer} layers"
    tokens = f" It was pretrained on {config.pretraining_tokens:,} tokens." if config.pretraining_tokens else ""
    return (
        f"---\nlibrary_name: transformers\npipeline_tag: text-{'classification' if is_classifier else 'generation'}\n"
        f"tags: [gptcli]\n---\n\n# {'Fine-tuned' if is_classifier else 'Language'} model\n\n"
        f"{shape}, with width {config.n_embd}, context {config.n_positions} and a vocabulary of {config.vocab_size:,}, "
        f"made with gptcli, a tool that follows {_PAPER}.{tokens}\n\n{facts}\n\n## Use\n\n{usage}\n"
    )


def pretraining_facts(result: PretrainResult) -> str:
    return (
        f"After {result.steps:,} updates, its loss on {result.val_tokens:,} held-out tokens of its corpus is "
        f"{result.val_loss:.3f} nats for each token. It has {result.parameters:,} parameters."
    )


def finetuning_facts(result: FinetuneResult) -> str:
    chosen = f" Epoch {result.best_epoch} was chosen on dev, which flatters the dev score." if result.best_epoch else ""
    return (
        f"It was fine-tuned on {result.train_examples:,} examples of {markdown_text(result.task)} for "
        f"{result.steps:,} updates.{chosen}\n\n| Split | Examples | Metric | Score |\n|---|---|---|---|\n"
        + "\n".join(row for score in (result, *result.other_splits) for row in _rows(score))
    )


def pretraining_card(config: GptcliConfig, settings: Training, result: PretrainResult) -> str:
    usage = '```sh\ngptcli generate FOLDER "Once upon a time"\ngptcli finetune --task rte --model FOLDER\n```'
    return card(config, pretraining_facts(result), usage + _where_settings_are(settings, result.steps))


def finetuning_card(config: GptcliConfig, settings: Training, result: FinetuneResult) -> str:
    usage = "```sh\ngptcli eval FOLDER\ngptcli predict FOLDER rows.csv --out predictions.csv\n```"
    return card(config, finetuning_facts(result), usage + _where_settings_are(settings, result.steps))


def export_card(config: GptcliConfig, run: dict[str, Any] | None, name: str) -> str:
    facts = ""
    if run and run["command"] == "pretrain":
        facts = pretraining_facts(PretrainResult(**run["result"]))
    elif run and config.task_format:
        facts = finetuning_facts(FinetuneResult(**run["result"]))
    if config.task_format is None:
        call = f'pipeline("text-generation", model={name!r})("Once upon a time", max_new_tokens=40)'
        remark = ""
    else:
        text = (
            '"A text."' if config.task_format == "classification" else '{"text": "A premise.", "text_pair": "A claim."}'
        )
        call = f'pipeline("text-classification", model={name!r})({text}, truncation=True)'
        remark = "\n\nThe tokenizer adds the task tokens, and `truncation=True` cuts long text as training did."
    return card(config, facts, f"```python\nfrom transformers import pipeline\n\n{call}\n```{remark}")


def _where_settings_are(settings: Training, steps: int) -> str:
    optimizer = "Muon with AdamW, which departs from the paper" if settings.optimizer == "muon" else "AdamW"
    summary = (
        f"{optimizer}. Batch {settings.batch_size}, rate {peak_rate(settings, steps):.3g}, "
        f"dropout {settings.dropout:g}, seed {settings.seed}"
    )
    return f"\n\n## Training\n\n{summary}. `run.json` has every setting.\n\n![Loss curves](loss.png)"


def _rows(score: Score) -> list[str]:
    size = f"{score.examples:,}" + (f" of {score.split_examples:,}" if score.examples < score.split_examples else "")
    sizes = {name: f"{count:,}" for name, count in score.metric_examples.items()}
    split = markdown_text(score.split)
    return [
        f"| {split} | {sizes.get(name, size)} | {markdown_text(name)} | {format_metric(name, value)} |"
        for name, value in score.metrics.items()
    ]
