import dev.trainbridge.Device;
import dev.trainbridge.Model;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.nn.norm.BatchNorm;
import dev.trainbridge.training.DefaultTrainingConfig;
import dev.trainbridge.training.EasyTrain;
import dev.trainbridge.training.GradientCollector;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.optimizer.Optimizer;
import dev.trainbridge.training.tracker.ParameterTracker;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;

/** Prints what training on the named devices gives without CUDA graphs, with them, and unasked. */
public final class Captured {
    public static void main(String[] args) {
        for (Boolean graphs : new Boolean[] {false, true, null}) {
            train(graphs, Stream.of(args).map(Device::fromName).toArray(Device[]::new));
        }
    }

    private static void train(Boolean graphs, Device[] devices) {
        Engine.getInstance().setRandomSeed(0);
        List<NDArray> seen = new ArrayList<>();
        float[] temperature = {1};
        try (Model model = Model.newInstance("captured")) {
            model.setBlock(
                    new SequentialBlock()
                            .add(Linear.builder().setUnits(5).build())
                            .add(BatchNorm.builder().build())
                            .add(Linear.builder().setUnits(3).build())
                            .addSingleton(x -> x.div(temperature[0])));
            ParameterTracker rates = (id, update) -> 0.05f / update;
            DefaultTrainingConfig config =
                    new DefaultTrainingConfig(Loss.softmaxCrossEntropyLoss())
                            .optOptimizer(
                                    Optimizer.nag()
                                            .setLearningRateTracker(rates)
                                            .setMomentum(0.5f)
                                            .build())
                            .optDevices(devices)
                            .optSyncBatchNorm(false); // Else no pass can be captured.
            Trainer trainer = model.newTrainer(graphs == null ? config : config.optGraphs(graphs));
            NDManager manager = model.getNDManager();
            for (int step = 0; step < 16; step++) {
                temperature[0] += 0.1f;
                // Too large to come back with the run, so the outputs stay where the graph wrote
                // them.
                NDArray x = manager.arange(1500 * 4f).add(step).sin().reshape(1500, 4);
                NDList labels = new NDList(manager.arange(1500).add(step).mod(3));
                if (step < 8) {
                    EasyTrain.trainBatch(
                            trainer,
                            new Batch(manager, new NDList(x), labels, 1500, null, null, 0, 0));
                } else {
                    try (GradientCollector collector = trainer.newGradientCollector()) {
                        for (int part = 1; part <= 3; part++) {
                            NDList outputs = trainer.forward(new NDList(x.mul(part).add(part)));
                            NDArray loss =
                                    trainer.getLoss().evaluate(labels, outputs).mul(0.1f * step);
                            collector.backward(loss);
                            seen.addAll(List.of(loss, outputs.head()));
                            temperature[0] += 0.1f;
                        }
                    }
                }
                trainer.step();
            }
            seen.add(model.getBlock().getParameters().valueAt(0).getArray());
            System.out.println(seen.stream().map(array -> array.abs().mean().getFloat()).toList());
        }
    }
}
