import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from gptcli.model import GptcliConfig
from gptcli.model.fast import attention, dropout
from gptcli.model.fast.lm_loss import WeightedCrossEntropy, log_probs, output_table, weights_unchanged
from gptcli.model.fast.lora import LoraKernel
from gptcli.model.fast.packing import merge, pack
from gptcli.model.heads import task_model_class
from gptcli.model.weights.lora import add_lora
from gptcli.system.hardware import Hardware


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.25, 0.9])
def test_dropout_has_the_right_rate_scale_and_gradient(rate):
    torch.manual_seed(0)
    x = torch.ones(4_000_003, requires_grad=True)
    y = dropout.dropout(x, rate)
    assert (y == 0).double().mean().item() == pytest.approx(rate, abs=0.002)
    assert y.double().mean().item() == pytest.approx(1, abs=0.005)
    for byte in range(8):  # every byte of a random word is as good as the others
        assert (y[byte::8] == 0).double().mean().item() == pytest.approx(rate, abs=0.004)
    y.sum().backward()
    assert torch.equal(x.grad, y.detach()) and dropout.dropout(x, 0) is x


@pytest.mark.parametrize("is_tree", [False, True])
def test_banded_attention_with_dropout_equals_the_plain_formula_under_the_same_masks(is_tree, monkeypatch):
    torch.manual_seed(0)
    sequences = [np.r_[np.zeros(200, int), np.full(50, end)] for end in (1, 2)] if is_tree else [np.zeros(300, int)]
    (block,) = pack([merge(sequences)] * 2)[0].groups
    drawn = []
    monkeypatch.setattr(attention, "keep_mask", lambda *given: drawn.append(dropout.keep_mask(*given)) or drawn[-1])
    qkv = torch.randn(2, 300, 3 * 16, dtype=torch.float64, requires_grad=True)
    q, k, v = qkv.view(2, 300, 3, 2, 8).permute(2, 0, 3, 1, 4)
    actual = attention.attention_kernel(q, k, v, block.mask, 0.25)

    assert len(drawn) > 1
    keep = torch.cat([F.pad(band, (0, 300 - band.shape[-1])) for band in drawn], 1).view(2, 2, 300, 300)
    visible = block.mask if is_tree else torch.ones(300, 300, dtype=torch.bool).tril()
    weights = (q @ k.mT / 8**0.5).masked_fill(~visible, -torch.inf).softmax(-1)
    expected = (weights * keep / 0.75) @ v
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, qkv, direction) for output in (actual, expected)))


@pytest.mark.parametrize("shared", [0, 5])
def test_banded_attention_equals_sdpa_with_grouped_heads_and_a_shared_prefix(shared):
    torch.manual_seed(0)
    shapes = [(2, 4, 150, 8), *[(2, 2, shared + 150, 8)] * 2]
    given = [torch.randn(shape, requires_grad=True) for shape in shapes]
    visible = torch.ones(2, 1, 150, shared + 150, dtype=torch.bool).tril(shared) if shared else None
    banded = attention.attention_kernel(*(x.double() for x in given), visible, 0.0).float()  # fp32 takes SDPA
    sdpa = attention.attention_kernel(*given, visible, 0.0)
    torch.testing.assert_close(banded, sdpa)
    direction = torch.randn_like(sdpa)
    torch.testing.assert_close(*(torch.autograd.grad(output, given, direction) for output in (banded, sdpa)))


def test_sdpa_may_not_choose_cudnn(monkeypatch):
    allowed = []
    monkeypatch.setattr(
        F,
        "scaled_dot_product_attention",
        lambda q, *_, **__: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()) or q,
    )
    attention.attention_kernel(*torch.ones(3, 1, 1, 2, 2), None, 0.0)
    assert allowed == [False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("row_multiple", [1, 64])  # a GPU pads the table
@pytest.mark.parametrize("tokens", [1, 700, 2500])
def test_the_sliced_lm_loss_equals_cross_entropy(tokens, row_multiple, monkeypatch):
    monkeypatch.setattr("gptcli.model.fast.lm_loss._ROW_MULTIPLE", {"cpu": row_multiple})
    assert len(output_table(torch.ones(2100, 8))) % row_multiple == 0
    torch.manual_seed(0)
    inputs = (torch.randn(tokens, 8, requires_grad=True), torch.randn(2100, 8, requires_grad=True))
    targets, weights = torch.randint(2100, (tokens,)), torch.rand(tokens) / tokens
    losses = F.cross_entropy(inputs[0] @ inputs[1].T, targets, reduction="none")
    actual, expected = 3 * WeightedCrossEntropy.apply(*inputs, targets, weights), 3 * losses @ weights
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, inputs))
    torch.testing.assert_close(log_probs(*inputs, targets), -losses)


def test_bf16_stays_accurate_when_all_logits_lie_far_below_zero_as_gpt2s_do():
    torch.manual_seed(0)
    hidden, table, targets = torch.randn(200, 16), 0.3 * torch.randn(500, 16), torch.randint(500, (200,))
    hidden[:, 0], table[:, 0] = 100, -1.2
    with torch.autocast("cpu", torch.bfloat16):
        actual = log_probs(hidden, table, targets)
    torch.testing.assert_close(actual, log_probs(hidden, table, targets), atol=0.05, rtol=0)


def test_casts_are_kept_for_one_update_only():
    table = torch.nn.Parameter(torch.randn(4, 4))
    with weights_unchanged(table.device), torch.autocast("cpu", torch.bfloat16):
        first, product = output_table(table), torch.eye(4) @ table
        assert output_table(table) is first
    table.data *= 2
    with weights_unchanged(table.device), torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(output_table(table), 2 * first) and torch.equal(torch.eye(4) @ table, 2 * product)


@given(
    st.lists(
        st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=40), min_size=1, max_size=4), min_size=1, max_size=5
    )
)
def test_in_a_packed_batch_each_token_sees_exactly_its_own_sequence(rows):
    batch, paths = pack([merge([np.array(sequence) for sequence in row]) for row in rows])
    prefixes = [{tuple(sequence[: end + 1]) for sequence in row for end in range(len(sequence))} for row in rows]
    assert len(batch.tokens) == sum(map(len, prefixes))  # nothing is padded, and nothing is stored twice

    numbered = torch.arange(1, len(batch.tokens) + 1)[:, None]
    assert torch.equal(batch.from_rows(batch.to_rows(numbered)), numbered)
    seen = {}
    for block, indices in zip(batch.groups, batch.to_rows(numbered), strict=True):
        causal = torch.ones(block.rows, 1, block.length, block.length, dtype=torch.bool).tril()
        for row, mask in zip(indices[..., 0] - 1, causal if block.mask is None else block.mask, strict=True):
            seen |= {int(query): row[keys].tolist() for query, keys in zip(row, mask[0], strict=True)}
    for sequence, path in zip([sequence for row in rows for sequence in row], paths, strict=True):
        assert batch.tokens[path].tolist() == sequence and batch.positions[path].tolist() == list(range(len(path)))
        assert all(seen[place] == path[: number + 1].tolist() for number, place in enumerate(path))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.03)])
def test_the_lora_kernel_matches_peft(precision, tolerance):
    results = []
    for kernels in (True, False):
        torch.manual_seed(0)
        config = GptcliConfig(vocab_size=20, n_embd=16, n_head=2, n_layer=2, dropout=0.0, task_format="classification")
        config.kernels, config.head_dropout = kernels, 0.0
        model = task_model_class(config)(config)
        add_lora(model, 4, ())
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in trained:
            torch.nn.init.normal_(weight, std=0.2)
        assert any(isinstance(module.forward, LoraKernel) for module in model.modules()) == kernels
        with Hardware("cpu", precision).autocast():
            output = model(torch.randint(20, (3, 7)), labels=torch.tensor([0, 1, 1]))
        results.append(torch.cat([x.flatten() for x in (output.logits, *torch.autograd.grad(output.loss, trained))]))
    assert (results[0] - results[1]).norm() < tolerance * results[1].norm()
