import dev.trainbridge.Device;
import dev.trainbridge.Model;
import dev.trainbridge.engine.DataException;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.engine.WorkerException;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.nn.norm.BatchNorm;
import dev.trainbridge.training.DefaultTrainingConfig;
import dev.trainbridge.training.EasyTrain;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.TrainingResult;
import dev.trainbridge.training.dataset.ArrayDataset;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.dataset.Dataset;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.optimizer.Optimizer;
import dev.trainbridge.training.tracker.Tracker;
import java.nio.file.Path;
import java.time.Duration;

/** One program for a lone process and for each rank of a job. Its argument is a folder. */
public final class Job {
    public static void main(String[] args) throws Exception {
        String[] passed = {"PyTorch", "2"};
        Class.forName("Optimizers").getMethod("main", String[].class).invoke(null, (Object) passed);
        wholeBatch("PyTorch");
        wholeBatch("MXNet");
        BlockJob.train();
        Engine.getEngine("MXNet").setRandomSeed(0);
        DefaultTrainingConfig config =
                new DefaultTrainingConfig(Loss.softmaxCrossEntropyLoss())
                        .optRankTimeout(Duration.ofMinutes(2))
                        .addTrainingListeners(TrainingListener.Defaults.logging());
        try (Model model = Model.newInstance("job", "MXNet")) {
            model.setBlock(Linear.builder().setUnits(3).build());
            NDManager manager = model.getNDManager();
            NDArray x = manager.arange(21 * 4f).sin().reshape(21, 4);
            NDArray y = manager.arange(21).mod(3);
            // The last batch has one row, so one rank has none of it.
            Dataset data =
                    new ArrayDataset.Builder().setData(x).optLabels(y).setSampling(5, true).build();
            try (Trainer trainer = model.newTrainer(config)) {
                System.out.println("rank " + trainer.getRank() + " " + trainer.getWorldSize());
                EasyTrain.fit(trainer, 2, data, data, Path.of(args[0]), 3);
                TrainingResult result = trainer.getTrainingResult();
                float output = trainer.evaluate(new NDList(x)).head().getFloat(0, 0);
                System.out.println(
                        "fitted "
                                + result.getTrainLoss()
                                + " "
                                + result.getValidateLoss()
                                + " "
                                + output);
                try {
                    NDList labels = new NDList(y.add(trainer.getRank()));
                    EasyTrain.trainBatch(
                            trainer,
                            new Batch(manager, new NDList(x), labels, 21, null, null, 0, 0));
                    trainer.step();
                } catch (WorkerException | DataException e) {
                    System.out.println("failed " + e.getMessage());
                }
            }
        }
    }

    /** A loss and an evaluator that mix the rows, a penalty, and statistics of all the rows. */
    private static void wholeBatch(String engine) throws Exception {
        Engine.getEngine(engine).setRandomSeed(0);
        Block last = Linear.builder().setUnits(4).build();
        Loss contrastive =
                new Loss("contrastive") {
                    @Override
                    public NDArray evaluate(NDList labels, NDList predictions) {
                        NDArray scores = predictions.head().matMul(labels.head().transpose());
                        NDArray own = scores.getManager().eye((int) scores.size(0));
                        NDArray penalty =
                                last.getParameters().valueAt(0).getArray().square().mean();
                        return scores.logSoftmax(1).mul(own).mean().neg().sqrt().add(penalty);
                    }
                };
        Evaluator greatest =
                new Evaluator("greatest") {
                    @Override
                    public NDArray evaluate(NDList labels, NDList predictions) {
                        return predictions.head().max();
                    }
                };
        DefaultTrainingConfig config =
                new DefaultTrainingConfig(contrastive)
                        .optOptimizer(
                                Optimizer.sgd().setLearningRateTracker(Tracker.fixed(0.3f)).build())
                        .optDevices(new Device[] {Device.of("cpu", 0), Device.of("cpu", 1)})
                        .addEvaluator(greatest)
                        .addTrainingListeners(TrainingListener.Defaults.basic());
        try (Model model = Model.newInstance("whole", engine)) {
            model.setBlock(new SequentialBlock().add(BatchNorm.builder().build()).add(last));
            NDArray x = model.getNDManager().arange(21 * 4f).square().sin().reshape(21, 4);
            // The last batch has three rows, so one rank has none of it.
            Dataset data =
                    new ArrayDataset.Builder()
                            .setData(x)
                            .optLabels(x)
                            .setSampling(9, false)
                            .build();
            try (Trainer trainer = model.newTrainer(config)) {
                trainer.initialize(new Shape(1, 4));
                EasyTrain.fit(trainer, 2, data, data);
                TrainingResult result = trainer.getTrainingResult();
                System.out.println(
                        "whole-"
                                + engine
                                + " "
                                + result.getTrainLoss()
                                + " "
                                + result.getValidateEvaluation("greatest")
                                + " "
                                + trainer.evaluate(new NDList(x)).head().getFloat(0, 0));
                // One step across two epochs, so the batch that a rank lacks is not its last.
                for (int epoch = 0; epoch < 2; epoch++) {
                    for (Batch batch : trainer.iterateDataset(data)) {
                        EasyTrain.trainBatch(trainer, batch);
                    }
                }
                trainer.step();
                float output = trainer.evaluate(new NDList(x)).head().getFloat(0, 0);
                System.out.println("across-" + engine + " " + output);
            }
        }
    }
}
