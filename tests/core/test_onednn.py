"""oneDNN's linear layer, held against PyTorch's own. It is made to run on any processor."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import trainbridge as tb
from trainbridge.engines.torch.ops import onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def products_made(monkeypatch):
    made, product = [], onednn._product
    monkeypatch.setattr(onednn, "IS_FASTER", True)
    monkeypatch.setattr(onednn, "_LEAST_WEIGHTS", 30)
    monkeypatch.setattr(onednn, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(onednn, "_product", lambda *given: made.append(1) or product(*given))
    torch.manual_seed(0)
    return made


def learning(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


def assert_same_as_pytorch(function, *leaves, ours=onednn.linear):
    found = []
    for linear in (ours, functional.linear):
        output = function(linear, *leaves)
        seed = torch.linspace(-1, 1, output.numel()).reshape(output.shape).to(output.dtype)
        found.append((output, torch.autograd.grad(output, leaves, seed)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


USES = {
    "plain": lambda linear, x, w, b: linear(x, w, b),
    "no bias": lambda linear, x, w, b: linear(x, w) + b,
    "three axes": lambda linear, x, w, b: linear(x.view(2, 4, 8).transpose(0, 1), w, b),
    "transposed": lambda linear, x, w, b: linear(x.T, w.T.contiguous().T, b),
    "gaps": lambda linear, x, w, b: linear(x[::2], w.repeat(1, 2)[:, ::2], b.repeat(2)[::2]),
    "broadcast": lambda linear, x, w, b: linear(x[:1].expand(5, 8), w, b[:1].expand(6)),
    "summed": lambda linear, x, w, b: linear(x, w, b).sum(),
    "result written over": lambda linear, x, w, b: linear(x.view(2, 4, 8), w, b).relu_(),
    "frozen, input written over": lambda linear, x, w, b: (
        linear(y := x * 1, w.detach(), b) + y.mul_(2)[:, :6] + w.sum()
    ),
    "gradient penalty": lambda linear, x, w, b: torch.autograd.grad(
        linear(x, w, b).tanh().sum(), x, create_graph=True
    )[0],
}


@pytest.mark.parametrize("use", USES)
def test_values_and_gradients_are_those_of_pytorch(use, products_made):
    assert_same_as_pytorch(USES[use], learning(8, 8), learning(6, 8), learning(6))
    assert products_made


@pytest.mark.parametrize("use", sorted(USES.keys() - {"result written over"}))
def test_so_are_those_of_the_layer_with_a_relu(use, products_made):
    def rectified(linear, *leaves):
        if linear is functional.linear:
            return USES[use](lambda *operands: linear(*operands).relu(), *leaves)
        return USES[use](partial(linear, then_relu=True), *leaves)

    given = learning(8, 8), learning(6, 8), learning(6)
    assert_same_as_pytorch(rectified, *given, ours=onednn.linear_in_graphs)
    assert products_made


def in_bfloat16(linear, *operands):
    with torch.autocast("cpu"):
        return linear(*operands)


def without_onednn(linear, *operands):
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return linear(*operands)


LEFT_ALONE = {
    "float64": lambda linear, x, w: linear(x.double(), w.double()),
    "one row": lambda linear, x, w: linear(x[0], w),
    "vmap": lambda linear, x, w: torch.vmap(lambda part: linear(part, w))(x.view(2, 4, 8)),
    "autocast": in_bfloat16,
    "oneDNN off": without_onednn,
    "checkpointing": lambda linear, x, w: checkpoint(linear, x, w, use_reentrant=False),
}


@pytest.mark.parametrize("use", LEFT_ALONE)
def test_what_onednn_does_not_know_is_left_to_pytorch(use, products_made):
    assert_same_as_pytorch(LEFT_ALONE[use], learning(8, 8), learning(6, 8))
    assert not products_made


def test_a_wrong_width_gets_the_error_of_pytorch():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        onednn.linear(torch.ones(8, 7), torch.ones(6, 8))


def test_a_model_trains_as_in_a_plain_loop(products_made):
    model = nn.Sequential(nn.Linear(8, 6), nn.ReLU(inplace=True), nn.Linear(6, 5))
    plain, x, y = copy.deepcopy(model), torch.randn(9, 8), torch.randn(9, 5)
    functional.mse_loss(plain(x), y).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    with tb.Trainer(model, nn.MSELoss(), tb.SGD(0.1), "cpu:0,cpu:1") as trainer:
        trainer.train_batch(x, y)
        trainer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert products_made


def test_the_projections_of_attention_are_reached_too(products_made):
    model = nn.TransformerEncoderLayer(8, 2, 4, 0.0, batch_first=True)
    plain, x, y = copy.deepcopy(model), torch.randn(9, 3, 8), torch.randn(9, 3, 8)
    functional.mse_loss(plain(x), y).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    with tb.Trainer(model, nn.MSELoss(), tb.SGD(0.1), "cpu:0") as trainer:
        trainer.train_batch(x, y)
        trainer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert len(products_made) == 4 * 3 - 1  # The input needs no gradient.
