"""The fast paths against the public `forward`, and that against the paper's formulas, written out here."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from gptcli.data.corpus.batches import TextBatches
from gptcli.data.tasks.batches import TaskBatches
from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tokenizer import Tokenizer
from gptcli.model import GptcliConfig, GptcliForCausalLM
from gptcli.model.heads import task_model_class
from gptcli.scoring.predictions import Predictor
from gptcli.settings import Execution, Training
from gptcli.system.hardware import Hardware
from gptcli.training.loop import open_trainer

TOKENIZER = Tokenizer.learn(["abc"], 257).with_task_tokens()
KINDS = ["classification", "entailment", "similarity", "multiple-choice", "regression"]
BACKBONES = {"post": {}, "pre": {"norm": "pre"}, "lstm": {"backbone": "lstm", "lstm_units": 24, "n_layer": 1}}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def config_of(backbone="post", **more):
    torch.manual_seed(0)
    shape = {"vocab_size": TOKENIZER.size, "n_positions": 200, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GptcliConfig(
        **shape | {"dropout": 0.0, "head_dropout": 0.0, "initializer_range": 0.2} | BACKBONES[backbone] | more
    )


def task_of(kind, backbone="post", count=7):
    rng = random.Random(1)

    def text(longest):  # two letters, so that answers often begin alike, and some are equal
        return "".join(rng.choices("ab", k=rng.randint(1, longest)))

    format = "similarity" if kind == "regression" else kind
    examples = [
        Example(
            texts=(text(170), text(40))[: 1 if kind == "classification" else 2],
            choices=tuple(text(4) for _ in range(rng.randint(2, 5))) if kind == "multiple-choice" else (),
            label=5 * rng.random() if kind == "regression" else rng.randrange(2),
        )
        for _ in range(count)
    ]
    head = (
        {"num_labels": 1, "problem_type": "regression", "target_mean": 2.0, "target_std": 1.5}
        if kind == "regression"
        else {}
    )
    config = config_of(backbone, task_format=format, pad_token_id=TOKENIZER.task_ids[1], **head)
    return task_model_class(config)(config), examples, Inputs(examples, format, TOKENIZER, 200)


def plain_scores_and_loss(model, examples, inputs, lm_coef):
    """Run every sequence by itself."""
    scores, task_losses, lm_losses = [], [], []
    for number, example in enumerate(examples):
        vectors = []
        for ids in map(torch.from_numpy, inputs.sequences(number)):
            hidden = model.transformer(ids[None]).last_hidden_state[0]
            losses = F.cross_entropy(hidden[:-1] @ model.transformer.wte.weight.T, ids[1:], reduction="none")
            lm_losses.append(losses[~torch.isin(ids[1:], torch.tensor(TOKENIZER.task_ids))].mean())
            vectors.append(hidden[-1])
        logits = model.score(torch.stack(vectors))[:, 0] if example.choices else model.score(sum(vectors))
        if model.config.problem_type == "regression":
            scores.append(logits * 1.5 + 2.0)
            task_losses.append((logits[0] - (example.label - 2.0) / 1.5) ** 2)
        else:
            scores.append(logits)
            task_losses.append(-logits.log_softmax(0)[example.label])
    return scores, torch.stack(task_losses).mean() + lm_coef * torch.stack(lm_losses).mean()


def gradient_of(loss, model):
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])


def update_of(model, source, budget, device="cpu", precision="fp32", step=0, compile=False):
    execution = Execution(micro_batch_tokens=budget, compile=compile)
    with open_trainer(model, source, Training(clip_norm=1e9), Hardware(device, precision), execution) as trainer:
        if scaler := trainer.accelerator.scaler:
            scaler.load_state_dict(scaler.state_dict() | {"scale": 64.0})
        update = trainer.update(step, lr_factor=0.0)
        return update, torch.cat([parameter.grad.flatten() for parameter in trainer.trained]).cpu()


def padded(inputs):
    """Return tokens and mask, with padding on either side."""
    ids = torch.zeros(len(inputs), max(len(inputs.sequences(n)) for n in range(len(inputs))), 200, dtype=torch.long)
    mask = torch.zeros_like(ids)
    for number in range(len(inputs)):
        for row, sequence in enumerate(inputs.sequences(number)):
            place = slice(-len(sequence), None) if number % 2 else slice(len(sequence))
            ids[number, row, place], mask[number, row, place] = torch.from_numpy(sequence), 1
    return ids, mask


def assert_same_update(model, source, budget, loss, gradient, device="cpu", **options):
    outcome, actual = update_of(model, source, budget, device, **options)
    rounding = 1e-5 if device == "cpu" else 5e-5  # a GPU adds up in another order
    assert outcome.losses["loss"] == pytest.approx(loss.item(), abs=rounding)
    assert outcome.norm == pytest.approx(gradient.norm().item(), rel=1e-4)
    torch.testing.assert_close(actual, gradient, atol=rounding, rtol=1e-4)


def batches_of(model, examples, inputs, batch_size, lm_coef):
    labels = torch.tensor([example.label for example in examples])
    return TaskBatches(inputs, labels, batch_size, 0, lm_coef, model.transformer.can_share_prefixes)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("kind", KINDS)
def test_l3_and_its_gradient_equal_the_plain_ones_at_any_micro_batch_size(kind, backbone, device):
    model, examples, inputs = task_of(kind, backbone)
    loss = model(*padded(inputs), labels=torch.tensor([example.label for example in examples]), lm_coef=0.5).loss
    torch.testing.assert_close(loss, plain_scores_and_loss(model, examples, inputs, 0.5)[1])
    gradient = gradient_of(loss, model)
    for budget in (1, 300, 10_000):
        assert_same_update(model, batches_of(model, examples, inputs, 7, 0.5), budget, loss, gradient, device)


@pytest.mark.parametrize("kind", KINDS)
def test_without_the_auxiliary_loss_no_lm_gradient_flows_and_no_logits_are_made(kind, monkeypatch):
    monkeypatch.setattr("gptcli.model.heads.l1_kernel", None)
    model, examples, inputs = task_of(kind)
    _, loss = plain_scores_and_loss(model, examples, inputs, 0)
    assert_same_update(model, batches_of(model, examples, inputs, 7, 0), 300, loss, gradient_of(loss, model))


@pytest.mark.parametrize(("batch_size", "left_over"), [(4, 3), (6, 1)])
def test_the_short_last_batch_of_an_epoch_is_an_update_of_its_own(batch_size, left_over):
    model, examples, inputs = task_of("regression")
    source = batches_of(model, examples, inputs, batch_size, 0.5)
    assert source.steps_per_epoch == 2 and sorted(source.numbers(0) + source.numbers(1)) == list(range(7))
    last = [examples[number] for number in source.numbers(1)]
    assert len(last) == left_over
    _, loss = plain_scores_and_loss(model, last, Inputs(last, "similarity", TOKENIZER, 200), 0.5)
    assert_same_update(model, source, 1, loss, gradient_of(loss, model), step=1)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_l1_and_its_gradient_equal_the_plain_ones(backbone):
    model, ids = (
        GptcliForCausalLM(config_of(backbone, n_positions=201)),
        np.random.default_rng(0).integers(257, size=9000),
    )
    source = TextBatches(ids, 200, 0.01, 6, 0)
    windows = torch.tensor(np.stack([ids[start : start + 201] for start in source.starts(0)]))
    loss = model(windows, labels=windows).loss
    gradient = gradient_of(loss, model)
    for budget in (200, 800, 10_000):
        assert_same_update(model, source, budget, loss, gradient)


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("kind", KINDS)
def test_an_example_scores_the_same_alone_in_a_flat_batch_and_in_a_padded_one(kind, backbone):
    model, examples, inputs = task_of(kind, backbone)
    alone, _ = plain_scores_and_loss(model.eval(), examples, inputs, 0)
    found = Predictor(model, TOKENIZER, 200, Hardware("cpu", "fp32"))(examples)
    if kind == "regression":
        assert found.values == pytest.approx([score.item() for score in alone], abs=1e-5)
    else:
        assert found.confidences == pytest.approx([score.softmax(0).max().item() for score in alone], abs=1e-5)

    for in_batch, expected in zip(model(*padded(inputs)).logits, alone, strict=True):
        torch.testing.assert_close(in_batch[: len(expected)], expected, atol=1e-5, rtol=1e-5)


def test_swapping_a_similarity_pair_changes_no_score_even_when_it_is_cut():
    model, examples, _ = task_of("similarity")
    predictor = Predictor(model, TOKENIZER, 30, Hardware("cpu", "bf16"))
    found = predictor(examples)
    with pytest.raises(ValueError, match="both orders"):
        model(torch.arange(5)[None])
    assert found.truncated and found == predictor([Example(example.texts[::-1]) for example in examples])


def test_the_answers_of_a_question_share_their_head_dropout():
    config = config_of(task_format="multiple-choice", head_dropout=0.5)
    model, ids = task_model_class(config)(config).train(), torch.arange(5).expand(2, 3, 5)
    logits = model(ids).logits
    assert torch.allclose(logits, logits[:, :1].expand(2, 3), atol=1e-6) and not torch.allclose(logits[0], logits[1])


def test_gradient_checkpointing_changes_nothing_even_with_dropout():
    results = []
    for is_on in (False, True):
        model = GptcliForCausalLM(config_of(dropout=0.1)).train()
        if is_on:
            model.activation_checkpointing_enable()
        results.append(update_of(model, TextBatches(np.arange(9000) % 257, 200, 0.01, 2, 0), 400)[1])
    assert torch.equal(*results)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_gradients_point_the_same_way(precision, device):
    model, examples, inputs = task_of("multiple-choice")
    expected = gradient_of(plain_scores_and_loss(model, examples, inputs, 0.5)[1], model)
    _, actual = update_of(model, batches_of(model, examples, inputs, 7, 0.5), 300, device, precision)
    assert 1e-5 < (actual - expected).norm() / expected.norm() < 0.05  # rounded, so the precision was in force


def test_compiled_blocks_give_the_same_update_and_scoring_compiles_nothing(monkeypatch):
    # The default backend needs a C++ compiler and a minute. This one traces the same graphs.
    backend = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    model, examples, inputs = task_of("multiple-choice")
    _, loss = plain_scores_and_loss(model, examples, inputs, 0.5)
    gradient = gradient_of(loss, model)
    assert_same_update(model, batches_of(model, examples, inputs, 7, 0.5), 300, loss, gradient, compile=True)
    graphs = backend.frame_count
    Predictor(model, TOKENIZER, 200, Hardware("cpu", "fp32"))(examples)
    assert backend.frame_count == graphs > 0


def test_compiled_blocks_drop_the_same_elements(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    model, examples, inputs = task_of("classification")
    source = batches_of(model, examples, inputs, 7, 0.5)
    _, without_dropout = update_of(model, source, 10_000)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.3
    _, expected = update_of(model, source, 10_000)
    _, actual = update_of(model, source, 10_000, compile=True)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    assert not torch.allclose(expected, without_dropout, atol=1e-3)


def test_a_frozen_weight_stays_as_it_is():
    model, examples, inputs = task_of("classification")
    model.transformer.wte.requires_grad_(False)
    model.transformer.h[0].requires_grad_(False)
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    source = batches_of(model, examples, inputs, 7, 0.5)
    with open_trainer(model, source, Training(), Hardware("cpu", "fp32"), Execution(micro_batch_tokens=300)) as trainer:
        trainer.update(0, 1.0)
    assert all(torch.equal(p, before[name]) != p.requires_grad for name, p in model.named_parameters())
