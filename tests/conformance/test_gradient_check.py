"""A step checks before it updates."""

import warnings

import numpy as np
import pytest

import trainbridge as tb
from reference import OneDevice, assert_close, assert_identical, classifier, rows, train

ONE = np.ones((2, 1), np.float32)


def scaler(kit, weights=((0.5,),), loss="hinge", **options):
    model = kit.model(lambda w, x: kit.linear(x, w["w"]), {"w": np.array(weights, np.float32)})
    return tb.Trainer(model, loss, tb.SGD(1.0), kit.devices(2), **options)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_on_one_device_only_leaves_weights_state_and_schedule_untouched(kit, poison):
    optimizer = tb.Adam(lambda update: 0.1 / update, eps=1e-2)
    reference = OneDevice(kit, optimizer=optimizer)
    with classifier(kit, 3, optimizer) as trainer:
        train(trainer, *rows(9))
        before = trainer.state_dict()
        x, y = rows(9)
        x[-1, 0] = poison
        with pytest.raises(tb.GradientError, match="NaN or infinity"):
            train(trainer, x, y)
        assert_identical(trainer.state_dict(), before)
        train(trainer, *rows(9, seed=1))
        reference.step(*rows(9))
        reference.step(*rows(9, seed=1))
        assert_close(trainer.state_dict(), reference.weights)
        assert trainer.steps == 2


def test_skipped_steps_are_counted_and_spoil_neither_statistics_nor_history(kit):
    model = kit.layers("linear", "norm")
    bad = np.full((6, 4), np.nan), rows(6)[1]
    with tb.Trainer(model, "cross_entropy", None, kit.devices(2), skip_non_finite=True) as trainer:
        assert not train(trainer, *rows(6)).skipped
        before = trainer.state_dict()
        assert train(trainer, *bad).skipped
        assert_identical(trainer.state_dict(), before)
        assert np.isfinite(trainer.fit([bad, rows(6)])[0]["train_loss"])
        assert (trainer.steps, trainer.skipped_steps) == (2, 2)


def test_a_step_needs_a_batch_of_its_own(kit):
    with classifier(kit) as trainer:
        for _ in range(2):
            with pytest.raises(tb.GradientError, match="no finished backward pass"):
                trainer.step()
            train(trainer, *rows(4))


def test_zero_gradients_raise_until_a_step_has_had_others_and_then_warn_once(kit):
    with scaler(kit) as trainer:
        with pytest.raises(tb.GradientError, match="all zero"):
            train(trainer, 4 * ONE, ONE)
        train(trainer, ONE, ONE)
        with pytest.warns(RuntimeWarning, match="all zero"):
            train(trainer, ONE, ONE)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            train(trainer, ONE, ONE)
        assert trainer.steps == 3


def test_strict_gradients_always_raise_for_zeros(kit):
    with scaler(kit, strict_gradients=True) as trainer:
        train(trainer, ONE, ONE)
        with pytest.raises(tb.GradientError, match="all zero"):
            train(trainer, ONE, ONE)


def test_gradients_are_judged_after_the_reduction(kit):
    with scaler(kit) as trainer, pytest.raises(tb.GradientError, match="all zero"):
        train(trainer, np.array([[1.0], [-1.0]]), ONE)


def test_gradients_whose_signed_sum_is_zero_pass(kit):
    with scaler(kit, weights=[[0, 0]]) as trainer:
        train(trainer, np.array([[1.0, -1.0]] * 2), ONE)
        assert trainer.state_dict()["w"].tolist() == [[1, -1]]


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_gradients_whose_squares_underflow_or_overflow_pass(kit, size):
    with scaler(kit, weights=[[0, 0]]) as trainer:
        train(trainer, np.full((2, 2), size), ONE)
        np.testing.assert_allclose(trainer.state_dict()["w"], [[size, size]], rtol=1e-6)


def test_a_batch_of_no_weight_counts_as_zero_gradients(kit):
    with scaler(kit, loss=lambda p, y: ((p * y).sum(), y.sum())) as trainer:
        with pytest.raises(tb.GradientError, match="padding"):
            train(trainer, ONE, 0 * ONE)
        assert trainer.state_dict()["w"].item() == 0.5
