"""A Gluon block inside Java."""

import numpy as np
import pytest

from commands import compile_java, trainbridge

FACTORY = """
import trainbridge as tb

def make():
    mx = tb.import_mxnet()
    nn, model = mx.gluon.nn, mx.gluon.nn.HybridSequential()
    model.add(nn.BatchNorm(in_channels=2), nn.Dense(2, in_units=2))
    model.initialize(mx.init.Constant(mx.nd.array([[1, -2], [0.5, 1]])))
    model.hybridize()
    return model
"""
PROGRAM = """
import dev.trainbridge.*;
import dev.trainbridge.ndarray.*;
import dev.trainbridge.nn.*;
import dev.trainbridge.training.*;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.optimizer.Optimizer;
import dev.trainbridge.training.tracker.Tracker;

public class Normalised {
    public static void main(String[] arguments) {
        Device first = Device.of("cpu", 0);
        for (Device[] devices : new Device[][] {{first}, {first, Device.of("cpu", 1)}}) {
            var sgd = Optimizer.sgd().setLearningRateTracker(Tracker.fixed(0.1f)).build();
            var config = new DefaultTrainingConfig(Loss.l2Loss()).optOptimizer(sgd);
            try (Model model = Model.newInstance("normalised", "MXNet")) {
                model.setBlock(Block.fromPython("factory:make"));
                try (Trainer trainer = model.newTrainer(config.optDevices(devices))) {
                    NDManager manager = model.getNDManager();
                    NDList x = new NDList(manager.arange(16f).sqrt().reshape(8, 2));
                    EasyTrain.trainBatch(trainer, new Batch(manager, x, x, 8, null, null, 0, 0));
                    trainer.step();
                    for (Parameter parameter : model.getBlock().getParameters().values()) {
                        for (float value : parameter.getArray().toFloatArray()) {
                            System.out.println(value);
                        }
                    }
                }
            }
        }
    }
}
"""


@pytest.mark.long
def test_its_batch_norm_takes_the_whole_batch(tmp_path):
    (tmp_path / "factory.py").write_text(FACTORY)
    (source := tmp_path / "Normalised.java").write_text(PROGRAM)
    classes = compile_java([source], tmp_path)
    done = trainbridge("java", "-cp", classes, "Normalised", cwd=tmp_path)
    one, two = np.float32(done.stdout.split()).reshape(2, 14)
    np.testing.assert_allclose(two, one, atol=1e-5)
    assert "run whole" not in done.stderr
