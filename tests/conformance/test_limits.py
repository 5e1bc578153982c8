"""Clipping, lower precision, and memory."""

import gc
import sysconfig

import numpy as np
import pytest
import torch

import trainbridge as tb
from reference import OneDevice, assert_close, classifier, classifier_weights, classify, rows, train


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("limit", [0.05, 100])
def test_gradients_are_clipped_by_their_norm_over_all_devices(kit, limit, native):
    reference, first = OneDevice(kit, optimizer=tb.SGD(1.0)), classifier_weights()
    reference.step(*rows(7))
    gradients = {name: first[name] - reference.weights[name] for name in first}
    factor = min(1, limit / np.sqrt(sum(np.square(g).sum() for g in gradients.values())))
    assert (factor < 1) == (limit < 1)
    with classifier(
        kit, 3, kit.native_sgd(1.0) if native else tb.SGD(1.0), clip_norm=limit
    ) as trainer:
        train(trainer, *rows(7))
        assert_close(trainer.state_dict(), {n: first[n] - factor * gradients[n] for n in first})


def test_bf16_computes_in_bf16_and_keeps_float32_weights(kit):
    if kit.math is not torch:
        with pytest.raises(tb.TrainBridgeError, match="MXNet has no bf16"):
            classifier(kit, precision="bf16")
        return
    seen = set()

    def forward(w, x):
        seen.add((output := classify(kit)(w, x)).dtype)
        return output

    reference = OneDevice(kit)
    with classifier(kit, forward=forward, precision="bf16") as trainer:
        assert train(trainer, *rows(9)).loss == pytest.approx(reference.step(*rows(9)), abs=0.02)
        assert_close(trainer.state_dict(), reference.weights, 0.005)
        assert trainer.predict(rows(3)[0]).dtype == trainer.state_dict()["last"].dtype == np.float32
    assert seen == {torch.bfloat16}


@pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="Python itself then collects what another thread made, while that one sleeps",
)
@pytest.mark.parametrize("loss", ["cross_entropy", lambda p, _: (p * p).mean()])
def test_a_pass_frees_its_tensors_without_the_garbage_collector(kit, loss):
    def use(trainer):
        train(trainer, *rows(8))
        trainer.evaluate([rows(8)])
        trainer.predict(rows(8)[0])

    with classifier(kit, loss=loss, metrics="accuracy") as trainer:
        for _ in range(9):  # Past the audits and the captures.
            use(trainer)
        while gc.collect():  # What earlier tests have compiled takes several rounds to go.
            pass
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            use(trainer)
            gc.collect()
            kinds = set(map(type, gc.garbage))
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
    # MXNet's calls into C leave small cycles of their own.
    holding = ("trainbridge", "torch", "mxnet.ndarray", "mxnet.numpy")
    assert not {kind for kind in kinds if kind.__module__.startswith(holding)}


def test_running_out_of_memory_names_the_device_and_leaves_the_trainer_usable(kit):
    def forward(w, x):
        if x.shape[0] == 3:
            x = x + kit.petabyte_beside(x)
        return classify(kit)(w, x)

    reference = OneDevice(kit)
    reference.step(*rows(8))
    with classifier(kit, forward=forward) as trainer:
        with pytest.raises(tb.DeviceError, match=f"{kit.devices(2)[1]}.*out of memory.*smaller"):
            trainer.train_batch(*rows(7))
        train(trainer, *rows(8))
        assert_close(trainer.state_dict(), reference.weights)
