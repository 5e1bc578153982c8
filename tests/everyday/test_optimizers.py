"""Several optimizers, and other libraries' optimizers and schedulers."""

import pytest
import schedulefree
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau, StepLR

import trainbridge as tb
from oracle import batch, cpus, flat
from reference import assert_identical, rows, train
from storage.test_same_run import KillAt, KilledError

DATA = [batch(7, seed) for seed in range(3)]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 4))


def muon_with_adamw(model):
    matrices, rest = ([x for x in model.parameters() if x.ndim == n] for n in (2, 1))
    optimizers = [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(rest, 0.05)]
    plateau = ReduceLROnPlateau(optimizers[1], patience=0, threshold=0.9)
    return optimizers, [StepLR(optimizers[0], 2, 0.5), ExponentialLR(optimizers[1], 0.9), plateau]


def with_timms_cosine(model):
    from timm.scheduler import CosineLRScheduler

    optimizer = torch.optim.SGD(model.parameters(), 0.3, 0.9)
    return [optimizer], [CosineLRScheduler(optimizer, 9, warmup_t=2, t_in_epochs=False)]


def plain_loop(make):
    optimizers, schedulers = make(model := network())
    for epoch in range(3):
        for index, (x, y) in enumerate(DATA):
            model.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
            for each in schedulers[:2]:
                each.step_update(3 * epoch + index + 1) if len(schedulers) == 1 else each.step()
        for plateau in schedulers[2:]:
            plateau.step(1.0)  # No result is better by its threshold.
    return flat(model)


@pytest.mark.parametrize(
    ("make", "tolerance"), [(muon_with_adamw, 2e-3), (with_timms_cosine, 1e-5)]
)
def test_they_give_the_plain_loop_and_resume_exactly(tmp_path, torch_kit, make, tolerance):
    """Muon works in sixteen bits."""

    def run(**options):
        optimizers, schedulers = make(model := network())
        devices = torch_kit.devices(2)
        with tb.Trainer(model, "cross_entropy", optimizers, devices, scheduler=schedulers) as ours:
            ours.fit(DATA, epochs=3, progress=False, **options)
        return flat(model)

    torch.testing.assert_close(unbroken := run(), plain_loop(make), rtol=0, atol=tolerance)
    with pytest.raises(KilledError):
        run(checkpoint_dir=tmp_path, checkpoint_every=1, listeners=[KillAt(5)])
    assert torch.equal(run(checkpoint_dir=tmp_path), unbroken)


def test_functions_make_several_and_a_group_that_one_gains_is_trained():
    model, made = network(), []

    def optimizers(weights):
        made.extend(torch.optim.SGD([x], rate) for x, rate in zip(weights, (1, 2), strict=False))
        return made

    halving = {"scheduler": lambda optimizer: ExponentialLR(optimizer, 0.5)}
    with tb.Trainer(model, "cross_entropy", optimizers, cpus(2), **halving) as trainer:
        trainer.fit(DATA[:1], progress=False)
        assert [each.param_groups[0]["lr"] for each in made] == [0.5, 1]
        assert torch.equal(flat(model[2]), flat(network()[2]))
        made[0].add_param_group({"params": model[2].parameters()})
        trainer.fit(DATA[:1], progress=False)
        assert not torch.equal(flat(model[2]), flat(network()[2]))


def test_stored_state_finds_its_weights_by_name_and_another_grouping_is_refused(tmp_path):
    def trained(groups, file):
        model = network()
        model[0].bias.requires_grad_(False)  # So it has no state.
        made = [{"params": list(map(model.get_parameter, names))} for names in groups]
        made[0]["weight_decay"] = 0.5
        with tb.Trainer(model, "cross_entropy", torch.optim.AdamW(made, 0.1), cpus(1)) as trainer:
            if not file.exists():
                trainer.fit(DATA, progress=False)
                trainer.save(file)
            else:
                trainer.load(file)
            trainer.fit(DATA, progress=False)
        return flat(model)

    matrices, biases, file = ["0.weight", "2.weight"], ["0.bias", "2.bias"], tmp_path / "saved"
    unbroken = trained([matrices, biases], file)
    with pytest.raises(tb.CheckpointError, match=r"Group 0 .* 0\.bias, 0\.weight"):
        trained([biases, matrices], file)  # The biases would get the decay.
    assert torch.equal(trained([matrices[::-1], biases[::-1]], file), unbroken)


def pruning(model, optimizer):
    prune.l1_unstructured(model[0], "weight", 0.3)  # Its parameter is now called weight_orig.


def replacing_a_weight(model, optimizer):
    model[2].weight = nn.Parameter(model[2].weight.detach().flip(0))
    optimizer.add_param_group({"params": [model[2].weight]})


@pytest.mark.parametrize("looks", [False, True])
@pytest.mark.parametrize("edit", [pruning, replacing_a_weight])
def test_moments_stay_with_their_tensor_and_not_with_its_name(torch_kit, edit, looks):
    models = plain, model = network(), network()
    wanted, found = (torch.optim.Adam(each.parameters(), 0.05) for each in models)
    with tb.Trainer(model, "cross_entropy", found, torch_kit.devices(2)) as trainer:
        for index, (x, y) in enumerate(DATA):
            if index == 2:
                edit(plain, wanted)
                edit(model, found)
                assert not looks or found.state_dict()["state"].keys() == {0, 1, 2, 3}
            wanted.zero_grad()
            nn.functional.cross_entropy(plain(x), y).backward()
            wanted.step()
            train(trainer, x, y)
    torch.testing.assert_close(flat(model), flat(plain))
    states = (each.state_dict()["state"] for each in (found, wanted))
    torch.testing.assert_close(*states, check_device=False)  # A displaced weight stays on its card.


def test_sgd_without_momentum_rounds_no_decay_away():
    models = plain, model = network().bfloat16(), network().bfloat16()
    wanted, found = (torch.optim.SGD(each.parameters(), 0.1, weight_decay=0.01) for each in models)
    x, y = DATA[0][0][:1].bfloat16(), torch.ones(1, 4).bfloat16()
    (plain(x) * y).sum().backward()
    wanted.step()
    with tb.Trainer(model, lambda p, y: (p * y).sum(), found, cpus(1)) as trainer:
        train(trainer, x, y)
    assert torch.equal(flat(model), flat(plain))


def test_a_load_keeps_a_rate_that_is_a_tensor_and_the_groups_tuples(tmp_path):
    rate, model = torch.tensor(0.25), network()
    optimizer = torch.optim.Adam([{"params": model[i].parameters()} for i in (0, 2)], rate)
    with tb.Trainer(model, "cross_entropy", optimizer, cpus(1)) as trainer:
        optimizer.param_groups[1]["lr"] = 2.0
        trainer.save(tmp_path / "saved")
        optimizer.param_groups[1]["lr"] = rate.fill_(1)
        trainer.load(tmp_path / "saved")
        assert (rate.item(), optimizer.param_groups[0]["betas"]) == (0.25, (0.9, 0.999))
        rate.fill_(0.5)
        assert (train(trainer, *DATA[0]).rate, optimizer.param_groups[1]["lr"]) == (0.5, 2)


class Sharpness(torch.optim.SGD):
    """It has the usual form of SAM."""

    def second_step(self):
        super().step()


def adahessian(weights):
    from timm.optim import Adahessian

    return Adahessian(weights)


@pytest.mark.parametrize(
    ("words", "make"),
    [
        ("AdamWScheduleFree is schedule-free", schedulefree.AdamWScheduleFree),
        (
            "ScheduleFreeWrapper is schedule-free",
            lambda weights: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(weights)),
        ),
        ("LBFGS needs a closure", lambda w: [torch.optim.SGD(w[:1]), torch.optim.LBFGS(w[1:])]),
        ("Sharpness needs a closure", Sharpness),
        ("Adahessian needs the gradients' own graph", adahessian),
        ("updated twice", lambda w: [torch.optim.SGD(w), torch.optim.Adam(w[1:])]),
        ("Ours take all the weights", lambda w: [torch.optim.SGD(w), tb.Adam()]),
    ],
)
def test_an_optimizer_that_a_step_cannot_drive_is_refused_by_name(words, make):
    model = network()
    with pytest.raises(tb.TrainBridgeError, match=words):
        tb.Trainer(model, "cross_entropy", make(list(model.parameters())), cpus(1))


def test_one_of_timms_schedulers_that_counts_epochs_is_refused():
    from timm.scheduler import CosineLRScheduler

    optimizer = torch.optim.SGD((model := network()).parameters())
    with pytest.raises(tb.TrainBridgeError, match=r"CosineLRScheduler counts.*t_in_epochs=False"):
        tb.Trainer(model, "l2", optimizer, cpus(1), scheduler=CosineLRScheduler(optimizer, 9))


def test_a_scheduler_that_the_loop_steps_too_is_refused_before_it_gives_a_wrong_rate():
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scheduler.step()  # To begin further on is no mistake.
    with tb.Trainer(model, "cross_entropy", optimizer, "cpu:0", scheduler=scheduler) as trainer:
        assert [train(trainer, *rows(4)).rate for _ in range(2)] == [0.5, 0.25]
        weights = trainer.state_dict()
        scheduler.step()
        with pytest.raises(tb.TrainBridgeError, match="has stepped the scheduler"):
            train(trainer, *rows(4))
        assert_identical(trainer.state_dict(), weights)
