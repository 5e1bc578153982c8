"""What ranks promise for a model whose weights are sharded. They run as cases of ``job``."""

from contextlib import ExitStack
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import trainbridge as tb
from oracle import batch
from reference import assert_close, assert_identical, train

X, Y = batch(11)
Y[::3] = -100


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh()


class Network(nn.Module):
    """Its sizes are odd, so that the shards are unequal, and one of them is empty."""

    def __init__(self, seed=0, last=nn.Identity):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.blocks = nn.Linear(8, 5), nn.ModuleList(Block(5, 5) for _ in range(3))
        self.head, self.gate, self.last = nn.Linear(5, 4), nn.Linear(5, 1), last()
        self.tied = nn.Linear(5, 4)
        self.tied.weight = self.head.weight

    def forward(self, x, labels=None):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        scores = self.last(self.head(x) * self.gate(x) + self.tied(x))
        if labels is None:
            return scores
        return {"fit": cross_entropy(scores, labels), "size": scores.square().mean()}


def by_hand(model, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if not distributed.is_initialized():
        distributed.init_process_group("gloo")
    mesh = init_device_mesh(device, (2,))
    for layer in (*model.blocks, model):
        fully_shard(layer, mesh=mesh)
    return model


def contrastive(p, _):
    return cross_entropy(p[:, :2] @ p[:, 2:].T, torch.arange(len(p)))


def adamw(weights):
    return torch.optim.AdamW(weights, 0.02, eps=1e-2)


def unequal_rows_give_the_one_device_update_of_sharded_weights(kit, rank):
    for loss, optimizer in (
        (nn.CrossEntropyLoss(), tb.Adam(0.02, eps=1e-2)),
        (None, adamw),
        (contrastive, tb.SGD(0.1, 0.9)),
    ):
        options = {"clip_norm": 0.5, "metrics": ["accuracy"] if loss else []}
        model = Network(seed=rank)
        given = optimizer(model.parameters()) if callable(optimizer) else optimizer
        with (
            tb.Trainer(model, loss, given, kit.devices(1), shard_weights=True, **options) as ours,
            tb.Trainer(Network(), loss, optimizer, "cpu:0", distributed=False, **options) as alone,
        ):
            assert model.blocks[1].weight.to_local().shape == (3 - rank, 5)

            def pair(rows, loss=loss):
                return (X[rows], Y[rows]) if loss else ((X[rows], Y[rows]), None)

            for cut in 3, 11, 0, 6:  # At the ends, one rank has no rows.
                own = np.split(np.arange(11), [cut])[rank]
                accumulates = rank and isinstance(loss, nn.Module)
                for part in np.array_split(own, 1 + accumulates) if len(own) else ():
                    ours.train_batch(*pair(part))
                found, wanted = ours.step(), train(alone, *pair(slice(None)))
                assert found.metrics == pytest.approx(wanted.metrics, 1e-4)
                figures = ([x.loss, x.rows, x.gradient_norm] for x in (found, wanted))
                assert next(figures) == pytest.approx(next(figures), 1e-4)
            assert_close(ours.state_dict(), alone.state_dict())
            everything = [pair(slice(None))]
            assert ours.evaluate(everything[rank:]) == pytest.approx(
                alone.evaluate(everything), 1e-4
            )
            data = [(X, None)] * (1 + rank)
            np.testing.assert_allclose(ours.predict(data), alone.predict(data), atol=1e-5)


def assert_fits_as_alone(model, loss, data, devices, metrics=(), **options):
    plain, made = deepcopy(model), (loss, tb.SGD(0.1))
    with (
        tb.Trainer(model, *made, devices, metrics, shard_weights=True) as ours,
        tb.Trainer(plain, *made, "cpu:0", metrics, distributed=False) as alone,
    ):
        found, wanted = (each.fit(data, progress=False, **options) for each in (ours, alone))
        assert_close(ours.state_dict(), alone.state_dict())
    for name in metrics:
        assert found[0][f"train_{name}"] == pytest.approx(wanted[0][f"train_{name}"], 1e-4)


def accumulated_batches_under_a_gathered_loss_all_count(kit, _):
    data = tb.ArrayDataset(X, Y, 4)
    assert_fits_as_alone(Network(), contrastive, data, kit.devices(1), accumulate=3)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.cell = nn.Embedding(4, 3), nn.LSTM(3, 4, batch_first=True)

    def forward(self, ids):
        return self.cell(self.words(ids))[0] * 3


def a_recurrent_model_trains_and_a_rank_with_no_rows_measures_nothing(kit, _):
    def next_word(scores, ids):
        return cross_entropy(scores[:, :-1].transpose(1, 2), ids[:, 1:])

    ids = batch(45)[1].view(9, 5)
    data = tb.ArrayDataset(ids, ids, 4)
    assert_fits_as_alone(Recurrent(), next_word, data, kit.devices(1), ["perplexity"])


class Scoring(nn.Linear):
    def forward(self, x, marks):
        return (super().forward(x).square().sum(1) * marks).sum() / marks.sum()


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(8, 8)])
        self.heads = nn.ModuleList([Scoring(8, 4), Scoring(8, 4)])

    def forward(self, x, marks):
        return sum(head(self.blocks[0](x), marks) for head in self.heads)


def a_loss_that_a_sharded_layer_returns_trains_that_layer(kit, rank):
    for make in partial(Scoring, 8, 4), Scored:
        torch.manual_seed(0)
        plain = deepcopy(model := make())
        with (
            tb.Trainer(model, None, tb.SGD(0.1), kit.devices(1), shard_weights=True) as ours,
            tb.Trainer(plain, None, tb.SGD(0.1), "cpu:0", distributed=False) as alone,
        ):
            for marks in Y >= 0, torch.arange(11) % 2 > 0:  # Then rank 0 has no item.
                train(ours, (X[rank::2], marks[rank::2]), None)
                train(alone, (X, marks), None)
            assert_close(ours.state_dict(), alone.state_dict())


class Stop(tb.Listener):
    def on_training_batch(self, progress):
        if progress.steps == 3:
            progress.stop(now=True)


def a_run_resumes_and_opens_on_one_device(rank, folder):
    data = tb.ArrayDataset(X, Y.clamp(min=0), 2, shuffle=True)  # The last batch has one row.
    for number, optimizer in enumerate([tb.AdamW(0.02, eps=1e-2), adamw]):
        run, file = folder / f"sharded-{number}", folder / f"sharded-{number}.safetensors"

        def trainer(model, optimizer=optimizer, **options):
            return tb.Trainer(model, "cross_entropy", optimizer, "cpu:0", seed=0, **options)

        def fitted(model, run=None, listeners=(), is_in_stages=False, file=file):
            with trainer(by_hand(model, "cpu")) as ours:
                options = {"accumulate": 2, "checkpoint_dir": run, "listeners": listeners}
                for epochs in (1, 2) if is_in_stages else (2,):
                    ours.fit(data, data, epochs, progress=False, **options)
                if rank == 0:
                    ours.save(file)
                return ours.state_dict()

        fitted(Network(), run, [Stop()])
        unbroken = fitted(Network(), run / "staged", is_in_stages=True)
        assert_identical(fitted(Network(seed=1), run), unbroken)
        with (
            trainer(Network(seed=2), shard_weights=True) as ours,
            trainer(Network(seed=3), distributed=False) as alone,
            trainer(Network(), distributed=False) as unsharded,
        ):
            ours.load(file)
            alone.load(file)
            unsharded.fit(data, data, 2, accumulate=2, progress=False)
            for each in ours, alone, unsharded:
                each.fit(data, progress=False)
            assert_close(ours.state_dict(), unsharded.state_dict())
            assert_close(alone.state_dict(), unsharded.state_dict())


class Halving(tb.Listener):
    def on_gradients(self, progress, gradients):
        for gradient in gradients.values():
            gradient.mul_(0.5)


def sharded_weights_keep_the_check_and_lower_precision(kit, rank):
    x, y = X[rank::2], Y.clamp(min=0)[rank::2]
    made = "cross_entropy", tb.SGD(0.1), kit.devices(1)
    with (
        tb.Trainer(model := Network(), *made, shard_weights=True, precision="bf16") as ours,
        tb.Trainer(Network(), *made, distributed=False) as alone,
    ):
        seen, before = set(), ours.state_dict()
        with pytest.raises(tb.GradientError, match="NaN"):
            train(ours, x / (1 - rank), y)
        ours.train_batch(x, y)
        ours.evaluate([(x, y)])
        with pytest.raises(tb.TrainBridgeError, match="holds the gradients"):
            model.first.weight.grad.norm()
        with pytest.raises(tb.DataError, match="label 9 is out of range"):
            ours.train_batch(x, y.clamp(min=9 * rank))
        assert_identical(ours.state_dict(), before)
        model.head.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
        ours.fit([(x, y)], listeners=[Halving()], progress=False)
        alone.fit([(X, Y.clamp(min=0))], listeners=[Halving()], progress=False)
        assert_close(ours.state_dict(), alone.state_dict(), 5e-4)
        assert seen == {torch.bfloat16}


class Wide(nn.Linear):
    """Its layers are of four kinds: as usual, as GPT-2's are, checkpointed, and under vmap."""

    def __init__(self, kind):
        super().__init__(64, 64)
        self.kind = kind

    def forward(self, x):
        if self.kind == 1:
            return torch.addmm(self.bias, x, self.weight).tanh()
        usual = partial(nn.Linear.forward, self)
        if self.kind == 3:
            return torch.vmap(usual)(x[:, None])[:, 0].tanh()
        y = (
            checkpoint(usual, x, use_reentrant=False)
            if self.kind
            else usual(x[:, None]).relu_()[:, 0]
        )
        return y.tanh()


def autocast_keeps_no_copy_of_sharded_weights_for_backward(kit, rank):
    def trained(x, y, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 64), *map(Wide, (0, 1, 2, 0, 1, 2, 3)))
        model[4].requires_grad_(False)
        saved, most, hooks = [], [], ExitStack()

        def begin(*_):
            hooks.enter_context(saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x))

        def end(*_):
            hooks.close()
            most.append(sum(x.untyped_storage().nbytes() for x in saved))

        made = model, "cross_entropy", tb.SGD(0.1), kit.devices(1)
        with tb.Trainer(*made, precision="bf16", split="always", **options) as trainer:
            model.register_forward_pre_hook(begin)
            model.register_forward_hook(end)
            before = trainer.state_dict()
            train(trainer, x, y)
            after = trainer.state_dict()
        return np.concatenate([np.ravel(after[n] - before[n]) for n in after]), most[-1]

    y, one_cast = Y.clamp(min=0), 64 * 64 * 2
    ours, kept = trained(X[rank::2], y[rank::2], shard_weights=True)
    wanted, kept_alone = trained(X, y, distributed=False)
    assert np.linalg.norm(ours - wanted) < 2e-2 * np.linalg.norm(wanted)
    assert kept < 3 * one_cast < 5 * one_cast < kept_alone  # Under vmap, one stays.


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.detach().clamp_(-0.1, 0.1)
        return super().forward(x)


class Dropping(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = x if torch.rand([]) < 0.1 else layer(x)
        return x


class Unlucky(nn.Sequential):
    """It leaves a layer out on cue, as a rare draw would where no audit is looking."""

    def __init__(self):
        super().__init__(Block(4, 4), Block(4, 4), Block(4, 4).requires_grad_(False), nn.PReLU())
        self.skipped = self.discarded = None

    def forward(self, x):
        for number, layer in enumerate(self):
            y = x if number == self.skipped else layer(x)
            x = x if number == self.discarded else y
        return x


def ranks_that_leave_out_other_layers_are_refused_and_can_go_on(kit, rank):
    made = "cross_entropy", tb.SGD(0.1), kit.devices(1)
    x, y, model = X[rank::2], Y.clamp(min=0)[rank::2], Network(last=Unlucky)
    with (
        tb.Trainer(model, *made, shard_weights=True, split="always") as ours,
        tb.Trainer(whole := Network(last=Unlucky), *made, distributed=False) as alone,
    ):
        train(ours, x, y)
        for words, how, numbers in (
            ("gather different layers", "skipped", (0, 1)),
            ("gather different layers", "skipped", (None, 2)),  # The last that is sharded apart.
            ("reduce different gradients", "skipped", (3, None)),  # One in the model's own group.
            ("reduce different gradients", "discarded", (0, 1)),
            ("reduce different gradients", "discarded", (2, None)),
        ):
            setattr(model.last, how, numbers[rank])
            with pytest.raises(tb.TrainBridgeError, match=f"{words}.*layerdrop"):
                train(ours, x, y)
            setattr(model.last, how, None)
        train(alone, X, Y.clamp(min=0))
        model.last.skipped = whole.last.skipped = 1  # The same on all is exact.
        train(ours, x, y)
        train(alone, X, Y.clamp(min=0))
        assert_close(ours.state_dict(), alone.state_dict())


def what_sharded_weights_cannot_give_is_refused_on_every_rank(kit, rank):
    for words, last in (
        ("mixes rows", lambda: nn.Softmax(0)),
        ("BatchNorm", lambda: nn.BatchNorm1d(4)),
        ("writes the sharded weight last.weight", lambda: Clamping(4, 4)),
        ("Set any layerdrop to 0", lambda: Dropping(Block(4, 4), Block(4, 4))),
    ):
        made = Network(last=last), nn.CrossEntropyLoss(), None, kit.devices(1)
        with (
            tb.Trainer(*made, shard_weights=True) as ours,
            pytest.raises(tb.TrainBridgeError, match=words),
        ):
            ours.fit([(X, Y)] * rank, progress=False)
    model = Network()

    def penalised(p, y):
        return cross_entropy(p, y) + model.blocks[0].weight.full_tensor().square().sum()

    def decayed(p, y):
        return cross_entropy(p, y) + sum(x.square().mean() * p[0, 0] for x in model.parameters())

    for loss in decayed, penalised, tb.RowWise(penalised):
        words = "weight is used" if loss is decayed else r"blocks\.0\.weight"
        with (
            tb.Trainer(model, loss, None, kit.devices(1), shard_weights=True) as ours,
            pytest.raises(tb.TrainBridgeError, match=f"{words} outside its layer"),
        ):
            ours.fit([(X, Y)], progress=False)
    with pytest.raises(tb.TrainBridgeError, match="Adafactor works on whole matrices"):
        tb.Trainer(Network(), "l2", torch.optim.Adafactor, kit.devices(1), shard_weights=True)
    with pytest.raises(tb.TrainBridgeError, match=r"alone.*torchrun"):
        tb.Trainer(Network(), "l2", None, kit.devices(1), distributed=False, shard_weights=True)
