"""What two ranks promise each other. As a program, its arguments are FOLDER and CASE...

Each rank leaves a file for each case that it has kept. A failure ends the job, since the ranks may
then be out of step.
"""

import copy
import os
import random
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch.distributed
import torchmetrics

import trainbridge as tb
from kits import KITS, normal, replicas_of
from ranks import counts, missed_passes, sharded
from reference import (
    OneDevice,
    assert_close,
    assert_identical,
    classifier,
    classifier_weights,
    classify,
    rows,
    train,
)

FOLDER = Path(sys.argv[1]) if __name__ == "__main__" else None


def assert_same_on_all_ranks(trainer):
    states = [None, None]
    torch.distributed.all_gather_object(states, trainer.state_dict())
    assert_identical(*states)


def unequal_rows_and_devices_give_the_one_device_update_from_rank_0s_weights(kit, rank):
    optimizer, first = tb.Adam(0.01, eps=1e-3), classifier_weights(hidden=20_000)
    reference = OneDevice(kit, first, optimizer)
    model = kit.model(classify(kit), {name: array + rank for name, array in first.items()})
    with tb.Trainer(model, "cross_entropy", optimizer, kit.devices(1 + 2 * rank)) as trainer:
        assert (trainer.rank, trainer.world_size) == (rank, 2)
        for step, cut in enumerate([11, 2, 0]):  # At the ends, one rank has no rows.
            x, y = rows(11, step)
            own = np.arange(11)[cut:] if rank else np.arange(cut)
            for part in np.array_split(own, 1 + rank) if len(own) else ():
                trainer.train_batch(x[part], y[part])
            result = trainer.step()
            assert (result.loss, result.rows) == (pytest.approx(reference.step(x, y), 1e-5), 11)
        assert_close(trainer.state_dict(), reference.weights)
        assert_same_on_all_ranks(trainer)


def fit_and_evaluate_take_every_row_once(kit, rank):
    def outcome(distributed):
        own = torchmetrics.CohenKappa("multiclass", num_classes=3)
        metrics = ["accuracy", "f1", "auc", "top2", "perplexity", own]
        options = {"seed": 3 + rank * distributed, "clip_norm": 0.3, "distributed": distributed}
        with classifier(kit, 1, metrics=metrics, **options) as trainer:
            data = tb.ArrayDataset(*rows(21), batch_size=5, shuffle=True)
            return trainer.fit(data, data, 2, progress=distributed)[-1] | trainer.state_dict()

    assert_close(outcome(distributed=True), outcome(distributed=False))


def a_rank_that_runs_out_early_hangs_nobody(kit, rank):
    own = [rows(4, seed) for seed in range(3)] if rank else [rows(2)]
    with classifier(kit, 1) as trainer, classifier(kit, 1, distributed=False) as alone:
        everything = [rows(2), *(rows(4, seed) for seed in range(3))]
        assert trainer.evaluate(own) == pytest.approx(alone.evaluate(everything))
        trainer.fit(own, epochs=2, progress=False)
        assert trainer.steps == 6
        assert_same_on_all_ranks(trainer)


def statistics_and_lazy_layers_agree_and_a_checkpoint_is_rank_0s(kit, rank):
    x, y = normal(0, 9, 4), rows(9)[1]
    own = slice(2, None) if rank else slice(2)
    with tb.Trainer(kit.layers("norm", "lazy"), "cross_entropy", None, kit.devices(2)) as trainer:
        train(trainer, x[own], y[own])
        np.testing.assert_allclose(
            trainer.state_dict()["0.running_mean"], x.mean(0) / 10, atol=1e-6
        )
        saved = trainer.state_dict()
        trainer.save(FOLDER / f"of-rank-{rank}")
        train(trainer, x[own], y[own])
        assert_same_on_all_ranks(trainer)
        trainer.load(FOLDER / f"of-rank-{rank}")
        assert_identical(trainer.state_dict(), saved)
    assert not (FOLDER / "of-rank-1").exists()


def a_signal_to_one_rank_saves_all_and_the_run_resumes_exactly(kit, rank):
    class Noisy:
        def __iter__(self):
            for x, y in (rows(4 + rank, index) for index in range(5 - rank)):
                yield x + random.random(), y

    class Interrupt(tb.Listener):
        def on_training_batch(self, progress):
            if (rank, progress.steps) == (1, 3):
                signal.raise_signal(signal.SIGINT)

    def fit(seed, **options):
        model = kit.layers("linear", "norm", "dropout")
        random.seed(10 * seed + rank)
        with tb.Trainer(model, "cross_entropy", None, "cpu:0", seed=seed) as trainer:
            plan = {"max_steps": 8, "validate_every": 5, "accumulate": 2, "progress": False}
            trainer.fit(Noisy(), [rows(3)], **plan, **options)
            assert_same_on_all_ranks(trainer)
            return {n: x for n, x in trainer.state_dict().items() if "running" not in n}

    folder = FOLDER / type(kit).__name__
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        fit(0, checkpoint_dir=folder, listeners=[Interrupt()])
    assert [file.stem for file in folder.glob("batch-*")] == ["batch-000000004"]
    assert_identical(fit(1, checkpoint_dir=folder), fit(0))
    with classifier(kit, 1) as trainer, pytest.raises(tb.DataError, match="pair was expected"):
        trainer.fit(iter([None if rank else rows(4)]), checkpoint_dir=folder / "failing")


def one_ranks_trouble_is_raised_on_all_and_they_go_on(kit, rank):
    def forward(w, x):
        assert x.shape[0] != 5, "planted"
        return classify(kit)(w, x)

    x, y = rows(4)
    reference = OneDevice(kit)
    reference.step(x, y)
    with classifier(kit, 1, forward=forward) as trainer:
        with pytest.raises(
            tb.WorkerError, match="planted" if rank else "On rank 1: On (cpu:0|gpu:1).*planted"
        ):
            train(trainer, *rows(4 + rank))
        with pytest.raises(tb.DataError, match="disagree"):
            train(trainer, x, y[rank:])
        with pytest.raises(tb.GradientError, match="NaN"):
            train(trainer, x * (np.nan if rank else 1), y)
        with pytest.raises(tb.DataError, match="pair was expected"):
            trainer.fit([None] if rank else [(x, y)], progress=False)
        with pytest.raises(tb.TrainBridgeError, match="out of step"):
            trainer.evaluate([(x, y)]) if rank else train(trainer, x, y)
        train(trainer, x, y)
        assert_close(trainer.state_dict(), reference.weights)


def a_function_sees_the_rows_of_all_ranks(kit, rank):
    x, y = normal(3, 9, 4), normal(4, 9, 3)

    def loss(prediction, label):
        return kit.math.sqrt(((prediction - label) ** 2).mean())

    reference = OneDevice(kit)
    with classifier(kit, 1 + rank, loss=loss) as trainer:
        for cut in (3, 9, 0):
            own = slice(cut, None) if rank else slice(cut)
            batches = [(x[own], y[own])] if len(x[own]) else []
            expected = reference.step_on(lambda w, t: loss(classify(kit)(w, t(x)), t(y)))
            assert trainer.evaluate(batches)["loss"] == pytest.approx(expected, 1e-5)
            for batch in batches:
                trainer.train_batch(*batch)
            assert trainer.step().loss == pytest.approx(expected, 1e-5)
        assert_close(trainer.state_dict(), reference.weights)


def synchronised_batch_norm_spans_the_ranks(kit, rank):
    def outcome(devices, **options):
        model = kit.layers("norm", "linear", "norm")
        with tb.Trainer(
            model, "cross_entropy", tb.SGD(0.1), kit.devices(devices), **options
        ) as trainer:
            if not outcomes:
                trainer.save(FOLDER / f"start-{rank}")
            else:
                trainer.load(FOLDER / "start-0")
            for cut in (1, 9, 0, 5):
                own = slice(None) if not outcomes else slice(cut, None) if rank else slice(cut)
                if len(range(9)[own]):
                    trainer.train_batch(*(array[own] for array in rows(9, cut)))
                trainer.step()
            outcomes.append(trainer.state_dict())

    outcomes = []
    outcome(1, distributed=False)
    outcome(2)
    expected = [outcomes[0], None]
    torch.distributed.broadcast_object_list(expected)
    assert_close(outcomes[1], expected[0], 5e-5)


def a_models_own_loss_of_several_terms_is_that_of_all_the_ranks_rows(kit, rank):
    def forward(w, x, y):
        scores = classify(kit)(w, x)
        return kit.mean_cross_entropy(scores, y) + scores[y > 0].square().mean()

    (x, y), reference = rows(11), OneDevice(kit)
    with classifier(kit, 1 + rank, loss=None, forward=forward) as trainer:
        for cut in (1, 7):
            own = slice(cut, None) if rank else slice(cut)
            expected = reference.step_on(lambda w, t: forward(w, t(x), t(y)))
            assert train(trainer, (x[own], y[own]), None).loss == pytest.approx(expected, 1e-5)
        assert_close(trainer.state_dict(), reference.weights)


def named_losses_reach_a_rank_that_has_no_rows(kit, rank):
    def terms(scores, y):
        return {"fit": kit.mean_cross_entropy(scores, y), "size": scores[y > 0].square().mean()}

    x, y = rows(11)
    with (
        classifier(kit, 1, loss=tb.RowWise(terms)) as trainer,
        classifier(kit, 1, loss=terms, distributed=False) as alone,
    ):
        for cut in (4, 11):
            if len(own := np.split(np.arange(11), [cut])[rank]):
                trainer.train_batch(x[own], y[own])
            assert trainer.step().metrics == pytest.approx(train(alone, x, y).metrics, 1e-5)


def a_rank_whose_rows_do_not_fit_trains_them_in_pieces(kit, rank):
    def require_room(gradient):
        if rank and len(gradient) > 5:
            raise torch.OutOfMemoryError("A stand-in for a full card.")

    def forward(w, x):
        hidden = kit.linear(x, w["first"])
        if hidden.requires_grad:  # By then, the last layer's bucket is on its way.
            hidden.register_hook(require_room)
        return kit.linear(hidden.tanh(), w["last"])

    first = classifier_weights(hidden=200_000)
    reference, model = OneDevice(kit, first, tb.SGD(1e-3)), kit.model(forward, first)
    with (
        tb.Trainer(model, "cross_entropy", tb.SGD(1e-3), "cpu:0") as trainer,
        pytest.warns(RuntimeWarning, match="in pieces") if rank else nullcontext(),
    ):
        for count in 8, 8, 18, 18:
            x, y = rows(count)
            loss = train(trainer, x[rank::2], y[rank::2]).loss
            assert loss == pytest.approx(reference.step(x, y), 1e-4)
        assert_close(trainer.state_dict(), reference.weights)


def a_model_that_mixes_rows_is_refused_unless_it_is_always_to_be_split(kit, rank):
    def forward(w, x):
        return classify(kit)(w, x - x.mean(0))

    for count in (1, 4):  # One row alone cannot mix with anything.
        with (
            classifier(kit, 1, forward=forward) as trainer,
            pytest.raises(tb.TrainBridgeError, match=r'mixes rows.*split="always"'),
        ):
            train(trainer, *rows(count, rank))
    with classifier(kit, 1, forward=forward, split="always") as trainer:
        assert train(trainer, *rows(4, rank)).rows == 8


def a_good_step_has_two_exchanges_and_its_reduction_begins_in_backward(kit, rank):
    with classifier(kit, 2) as trainer:
        train(trainer, *rows(4))
        world, topics = trainer._core.world, []
        gather = world._gather
        world._gather = lambda topic, payload: topics.append(topic) or gather(topic, payload)
        for _ in range(3):
            trainer.train_batch(*rows(4))
            assert world.reductions_begun == 1
            trainer.step()
        assert topics == ["a step", "a check"] * 3


def sharded_state_is_saved_whole_by_rank_0_alone_and_opens_on_one_device(kit, rank):
    def trained(**options):
        trainer = classifier(kit, 1, optimizer=kit.native_adam(0.01), **options)
        train(trainer, *rows(6))
        return trainer

    path = FOLDER / f"alone-{type(kit).__name__}"
    with trained() as trainer:
        if rank == 0:  # The other has gone on to close.
            trainer.save(path)
    if rank == 0:
        with trained(distributed=False) as unbroken, trained(distributed=False) as resumed:
            train(resumed, *rows(6, 1))
            resumed.load(path)
            for each in (unbroken, resumed):
                train(each, *rows(6, 2))
            assert_close(resumed.state_dict(), unbroken.state_dict())


def a_rank_that_fails_while_summing_stalls_nobody(kit, rank):
    reference = OneDevice(kit)
    reference.step(*rows(4))
    with classifier(kit, 1, rank_timeout=60) as trainer, pytest.MonkeyPatch.context() as patch:
        trainer.train_batch(*rows(4))
        if rank:
            reducer = replicas_of(trainer)[0]._reducer
            patch.setattr(reducer, "finish", lambda _: bytearray(1 << 60))
        with pytest.raises(tb.DeviceError, match="out of memory"):
            trainer.step()
        patch.undo()
        train(trainer, *rows(4))
        assert_close(trainer.state_dict(), reference.weights)


def a_sparse_gradient_has_the_rows_of_all_ranks(kit, rank):
    torch.manual_seed(0)
    plain, ids = torch.nn.Embedding(9, 3, sparse=True), torch.tensor([1, 2, 2, 5])
    model, adam = copy.deepcopy(plain), torch.optim.SparseAdam(plain.parameters())
    torch.nn.functional.cross_entropy(plain(ids), ids % 3).backward()
    adam.step()
    with tb.Trainer(model, "cross_entropy", torch.optim.SparseAdam, "cpu:0") as trainer:
        train(trainer, ids[rank::2], ids[rank::2] % 3)
    torch.testing.assert_close(model.weight, plain.weight)


def a_lazy_update_has_the_rows_of_all_ranks(kit, rank):
    start, ids = kit.mx.init.Constant(1), np.float32([1, 2, 2, 5])
    model = kit.mx.gluon.nn.Embedding(9, 3, weight_initializer=start, sparse_grad=True)
    with tb.Trainer(model, "cross_entropy", kit.mx.optimizer.SGD(wd=1), "cpu:0") as trainer:
        train(trainer, ids[rank::2], ids[rank::2] % 3)
    assert np.flatnonzero((model.weight.data().asnumpy() != 1).all(1)).tolist() == [1, 2, 5]


CASES = {
    f"{promise.__name__}-{kit}": (promise, kit)
    for kit in ("torch", "torch-copy", "mxnet")
    for promise in (
        unequal_rows_and_devices_give_the_one_device_update_from_rank_0s_weights,
        fit_and_evaluate_take_every_row_once,
        a_rank_that_runs_out_early_hangs_nobody,
        statistics_and_lazy_layers_agree_and_a_checkpoint_is_rank_0s,
        a_signal_to_one_rank_saves_all_and_the_run_resumes_exactly,
        one_ranks_trouble_is_raised_on_all_and_they_go_on,
        a_function_sees_the_rows_of_all_ranks,
        synchronised_batch_norm_spans_the_ranks,
        a_good_step_has_two_exchanges_and_its_reduction_begins_in_backward,
        sharded_state_is_saved_whole_by_rank_0_alone_and_opens_on_one_device,
        a_model_that_mixes_rows_is_refused_unless_it_is_always_to_be_split,
        a_rank_that_fails_while_summing_stalls_nobody,
        *([a_sparse_gradient_has_the_rows_of_all_ranks] if kit == "torch" else []),
        *([a_models_own_loss_of_several_terms_is_that_of_all_the_ranks_rows] * (kit == "torch")),
        *([named_losses_reach_a_rank_that_has_no_rows] if kit == "torch" else []),
        *([a_rank_whose_rows_do_not_fit_trains_them_in_pieces] if kit == "torch" else []),
        *([missed_passes.a_counter_that_only_training_moves_does_so_too] * (kit == "mxnet")),
        *([a_lazy_update_has_the_rows_of_all_ranks] if kit == "mxnet" else []),
    )
}


def a_sharded_run_resumes_exactly_and_its_checkpoint_opens_on_one_device(_, rank):
    sharded.a_run_resumes_and_opens_on_one_device(rank, FOLDER)


CASES |= {
    promise.__name__: (promise, "torch")
    for promise in (
        counts.whole_batches_whose_losses_are_weighed_in_other_ways_are_refused,
        counts.a_count_that_may_have_been_raised_is_refused_only_beside_other_batches,
        counts.one_ranks_audit_of_few_items_keeps_the_way_that_both_have_found,
        counts.ranks_add_one_epsilon_and_take_no_constant_for_a_floor,
        counts.a_count_under_its_floor_is_not_added_up_as_a_constant,
        counts.low_counts_are_confirmed_and_raised_ones_refused,
        missed_passes.what_forward_keeps_reaches_a_rank_that_has_no_rows,
        missed_passes.a_rank_that_may_have_skipped_any_batch_is_refused_if_that_matters,
        missed_passes.so_does_a_count_that_the_loss_keeps_beside_a_log,
        missed_passes.what_a_loss_keeps_of_the_rows_cannot_and_is_refused,
        sharded.accumulated_batches_under_a_gathered_loss_all_count,
        sharded.a_recurrent_model_trains_and_a_rank_with_no_rows_measures_nothing,
        sharded.unequal_rows_give_the_one_device_update_of_sharded_weights,
        sharded.a_loss_that_a_sharded_layer_returns_trains_that_layer,
        sharded.sharded_weights_keep_the_check_and_lower_precision,
        sharded.autocast_keeps_no_copy_of_sharded_weights_for_backward,
        sharded.what_sharded_weights_cannot_give_is_refused_on_every_rank,
        sharded.ranks_that_leave_out_other_layers_are_refused_and_can_go_on,
        a_sharded_run_resumes_exactly_and_its_checkpoint_opens_on_one_device,
    )
}


def keep(case, rank):
    promise, kit = CASES[case]
    with pytest.MonkeyPatch.context() as patches:
        promise(KITS[kit](patches), rank)
    (FOLDER / f"{case}.kept-by-{rank}").touch()


if __name__ == "__main__":
    for case in sys.argv[2:]:
        keep(case, int(os.environ["RANK"]))
