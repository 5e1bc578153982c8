import dev.trainbridge.Model;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.engine.EngineException;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.nn.Block;
import dev.trainbridge.training.DefaultTrainingConfig;
import dev.trainbridge.training.EasyTrain;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.dataset.ArrayDataset;
import dev.trainbridge.training.dataset.Dataset;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.optimizer.Optimizer;
import dev.trainbridge.training.tracker.Tracker;
import java.util.Map;

/** The part of Job that trains Python blocks. One rank has no rows of each epoch's last batch. */
final class BlockJob {
    private BlockJob() {}

    static void train() throws Exception {
        train("normalised", 8);
        train("synchronised", 8);
        train("counting", 9); // A last batch of one row has no audit.
        train("spectral", 8);
    }

    private static void train(String kind, int rows) throws Exception {
        Engine.getEngine("PyTorch").setRandomSeed(0);
        Optimizer sgd = Optimizer.sgd().setLearningRateTracker(Tracker.fixed(0.1f)).build();
        DefaultTrainingConfig config = new DefaultTrainingConfig(Loss.l2Loss()).optOptimizer(sgd);
        try (Model model = Model.newInstance(kind, "PyTorch")) {
            model.setBlock(Block.fromPython("ranks.blocks:made", Map.of("kind", kind)));
            NDArray x = model.getNDManager().arange(10 * 4f).square().sin().reshape(10, 4);
            Dataset data =
                    new ArrayDataset.Builder()
                            .setData(x)
                            .optLabels(x)
                            .setSampling(rows, false)
                            .build();
            try (Trainer trainer = model.newTrainer(config)) {
                EasyTrain.fit(trainer, 2, data, null);
                float output = trainer.evaluate(new NDList(x)).head().getFloat(0, 0);
                System.out.println("block-" + kind + " " + output);
            } catch (EngineException e) {
                System.out.println("block-" + kind + " " + e.getMessage());
            }
        }
    }
}
