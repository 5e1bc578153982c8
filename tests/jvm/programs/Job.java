import dev.trainbridge.Device;
import dev.trainbridge.Model;
import dev.trainbridge.engine.DataException;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.engine.EngineException;
import dev.trainbridge.engine.WorkerException;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.LambdaBlock;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.nn.norm.BatchNorm;
import dev.trainbridge.training.DefaultTrainingConfig;
import dev.trainbridge.training.EasyTrain;
import dev.trainbridge.training.GradientCollector;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.TrainingResult;
import dev.trainbridge.training.dataset.ArrayDataset;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.dataset.Dataset;
import dev.trainbridge.training.evaluator.Evaluator;
import dev.trainbridge.training.initializer.Initializer;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.optimizer.Optimizer;
import dev.trainbridge.training.tracker.Tracker;
import java.nio.file.Path;
import java.time.Duration;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Random;
import java.util.function.BinaryOperator;
import java.util.function.UnaryOperator;

/** One program for a lone process and for each rank of a job. Its argument is a folder. */
public final class Job {
    private static int batchNumber; // In the present attempt.
    private static Batch current;

    public static void main(String[] args) throws Exception {
        String[] passed = {"PyTorch", "2"};
        Class.forName("Optimizers").getMethod("main", String[].class).invoke(null, (Object) passed);
        wholeBatch("PyTorch");
        wholeBatch("MXNet");
        blocks();
        loopsByHand();
        loopsWhoseNumbersChange();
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

    /** Blocks that a rank can run by itself, and those that it cannot. */
    private static void blocks() throws Exception {
        NDArray[] kept = new NDArray[1];
        Map<String, UnaryOperator<NDArray>> endings = new LinkedHashMap<>();
        endings.put("exact-scaled", h -> h.div(4).div(h.size(1)));
        endings.put("exact-watched", h -> Float.isNaN(h.mean().getFloat()) ? null : h.mul(0.5));
        Random coin = new Random(3);
        endings.put(
                "exact-branching",
                h -> coin.nextBoolean() ? h.mul(4).add(h.zerosLike().tanh().mul(0.5)) : h.mul(4));
        endings.put("inexact-taken", h -> h.get(h.argMax(1).minimum(1)));
        endings.put("inexact-max", h -> h.div(h.abs().max().stopGradient()));
        endings.put("inexact-read", h -> h.div(h.abs().max().getFloat()));
        endings.put("inexact-running", h -> h.cumSum(0));
        endings.put("inexact-first", h -> h.sub(h.get(0)));
        endings.put("inexact-size", h -> h.div(h.size(0)));
        endings.put("inexact-hidden", h -> h.mul(0.3 / h.size(0)));
        endings.put("inexact-root", h -> h.div(Math.sqrt(h.square().mean().getFloat())));
        endings.put("inexact-filled", h -> h.mul(h.getManager().full(h.getShape(), 1f / h.size())));
        double[] seen = {0};
        endings.put("inexact-seen", h -> h.mul(seen[0]).add(0 * (seen[0] += h.size(0))));
        endings.put("inexact-place", h -> h.add(h.getManager().arange(h.size(0)).reshape(-1, 1)));
        endings.put(
                "inexact-state",
                h -> {
                    NDArray centred = kept[0] == null ? h : h.sub(kept[0]);
                    kept[0] = h.mean().stopGradient();
                    kept[0].detach();
                    return centred;
                });
        for (Map.Entry<String, UnaryOperator<NDArray>> each : endings.entrySet()) {
            attempt(each.getKey(), each.getValue(), Loss.l2Loss(), null);
        }
        Loss withKept = lossOf((y, p) -> p.sub(y).square().mean().add(kept[0]));
        UnaryOperator<NDArray> keeping =
                h -> {
                    kept[0] = h.square().mean();
                    return h;
                };
        attempt("inexact-field", keeping, withKept, null);
        Loss floored = lossOf((y, p) -> errors(y, p).sum().div(y.gt(0.9).sum().maximum(3)));
        attempt("exact-floored", h -> h, floored, null);
        attempt("exact-halved", h -> h, lossOf((y, p) -> errors(y, p).sum().div(8)), null);
        Block same = LambdaBlock.singleton(h -> h);
        attempt("exact-one-row", same, floored, null, 2, 8, 1);
        int[] calls = {0, 0};
        Loss annealed = lossOf((y, p) -> errors(y, p).mean().mul(0.1 * ++calls[0]));
        Block counting = LambdaBlock.singleton(h -> h.mul(0.2 * ++calls[1]));
        attempt("exact-counters", counting, annealed, null, 1, 5, 3, 5);
    }

    private static void loopsByHand() throws Exception {
        Map<String, BinaryOperator<NDArray>> losses = new LinkedHashMap<>();
        losses.put("exact-means", (y, p) -> errors(y, p).mean().add(p.abs().mean().mul(0.1)));
        losses.put("exact-by-size", (y, p) -> errors(y, p).sum().div(y.size(0)).div(2));
        losses.put("exact-quartered", (y, p) -> errors(y, p).mean().div(4).mul(0.25f));
        losses.put(
                "exact-by-width", (y, p) -> errors(y, p).sum(new int[] {1}).div(y.size(1)).mean());
        losses.put("exact-by-float", (y, p) -> errors(y, p).sum().div((float) y.size()).div(4));
        losses.put("inexact-twice", (y, p) -> errors(y, p).mean().div(y.size(0)));
        losses.put("inexact-halved", (y, p) -> errors(y, p).sum().div(2));
        losses.put("inexact-sums", (y, p) -> errors(y, p).sum().add(p.abs().sum().mul(0.1)));
        losses.put("inexact-undone", (y, p) -> errors(y, p).mean().mul(y.size(0)));
        losses.put("inexact-masked", (y, p) -> errors(y, p).mul(y.gt(0)).sum().div(y.gt(0).sum()));
        losses.put("inexact-share", (y, p) -> errors(y, p).mul(y).mean().div(y.mean()));
        losses.put("inexact-number", (y, p) -> errors(y, p).mean().div(y.mean().getFloat()));
        losses.put("inexact-int", (y, p) -> errors(y, p).mean().mul((int) y.size(0)));
        losses.put("inexact-square", (y, p) -> errors(y, p).div(y.getShape().get(0)).mean());
        losses.put("inexact-constant", (y, p) -> errors(y, p).sum().div(4));
        losses.put("inexact-ragged", (y, p) -> errors(y, p).mean().mul(0.3 / y.size(0)));
        losses.put(
                "inexact-scaled",
                (y, p) -> errors(y, p).mean().div(Math.sqrt(y.square().mean().getFloat())));
        losses.put(
                "exact-logged",
                (y, p) -> {
                    NDArray loss = errors(y, p).mean();
                    return loss.getFloat() * y.size(0) < 0 ? null : loss.mul(0.1f).div(3);
                });
        for (Map.Entry<String, BinaryOperator<NDArray>> each : losses.entrySet()) {
            attempt(each.getKey(), h -> h, Loss.l2Loss(), each.getValue());
        }
        BinaryOperator<NDArray> mean = losses.get("exact-means");
        attempt("inexact-inside", h -> h.mul(0.3 / h.size(0)), Loss.l2Loss(), mean);
        // One rank has none of three rows, and a step's batches are shared out unlike each other.
        Block same = LambdaBlock.singleton(h -> h);
        attempt("exact-uneven", same, Loss.l2Loss(), mean, 2, 4, 3, 3, 5, 5, 8, 3);
        attempt("inexact-spare", BatchNorm.builder().build(), Loss.l2Loss(), mean, 1, 3);
        try (Model model = Model.newInstance("critic");
                Trainer critic = withLayer(model).newTrainer(sgd(Loss.l2Loss()))) {
            // It has more weights, so its devices compute the other's gradients.
            BinaryOperator<NDArray> judged =
                    (y, p) -> errors(y, critic.forward(new NDList(p)).head()).mean().mul(1e-3);
            attempt("exact-judged", same, Loss.l2Loss(), judged, 1, 5, 3);
            attempt("exact-added", same, Loss.l2Loss(), judged, 2, 5, 3, 3, 8);
            attempt("exact-clipped", same, Loss.l2Loss(), judged, 1, 8, 5);
        }
    }

    private static void loopsWhoseNumbersChange() throws Exception {
        Block same = LambdaBlock.singleton(h -> h);
        // After a last batch of half the size, the next epoch's coefficient doubles as the rows do.
        BinaryOperator<NDArray> warmed = (y, p) -> errors(y, p).mean().mul(1 + batchNumber / 2);
        attempt("exact-warmed", same, Loss.l2Loss(), warmed, 1, 8, 4, 8);
        // It counts all the rows of the first batch only.
        BinaryOperator<NDArray> counted = (y, p) -> errors(y, p).sum().div(y.size(0) - batchNumber);
        attempt("inexact-counted", same, Loss.l2Loss(), counted, 1, 8, 8);
        BinaryOperator<NDArray> watched =
                (y, p) -> {
                    p.mul(0).sum().add(9 + batchNumber).getFloat();
                    return errors(y, p).mean().mul(0.1f);
                };
        attempt("exact-coinciding", same, Loss.l2Loss(), watched, 1, 8, 8);
        BinaryOperator<NDArray> bySize = (y, p) -> errors(y, p).sum().div(current.getSize());
        attempt("exact-over-none", same, Loss.l2Loss(), bySize, 1, 8, 3);
    }

    private static Model withLayer(Model model) {
        Block wide = Linear.builder().setUnits(8).build();
        model.setBlock(new SequentialBlock().add(wide).add(Linear.builder().setUnits(4).build()));
        return model;
    }

    private static DefaultTrainingConfig sgd(Loss loss) {
        return new DefaultTrainingConfig(loss)
                .optInitializer(Initializer.ONES, Parameter.Type.WEIGHT)
                .optOptimizer(Optimizer.sgd().setLearningRateTracker(Tracker.fixed(1)).build());
    }

    private static NDArray errors(NDArray labels, NDArray predictions) {
        return predictions.sub(labels).square();
    }

    private static Loss lossOf(BinaryOperator<NDArray> function) {
        return new Loss("own") {
            @Override
            public NDArray evaluate(NDList labels, NDList predictions) {
                return function.apply(labels.head(), predictions.head());
            }
        };
    }

    /** Prints a weight after two batches, or the refusal. EasyTrain's are one step. */
    private static void attempt(
            String name, UnaryOperator<NDArray> ending, Loss loss, BinaryOperator<NDArray> byHand)
            throws Exception {
        Block last = LambdaBlock.singleton(ending::apply);
        attempt(name, last, loss, byHand, byHand == null ? 2 : 1, 8, 5);
    }

    /** Does the same for batches of these sizes, so many to a step. */
    private static void attempt(
            String name,
            Block ending,
            Loss loss,
            BinaryOperator<NDArray> byHand,
            int inAStep,
            int... sizes)
            throws Exception {
        Block layer = Linear.builder().setUnits(4).build();
        try (Model model = Model.newInstance(name)) {
            model.setBlock(new SequentialBlock().add(layer).add(ending));
            NDArray all = model.getNDManager().arange(40 * 4f).square().sin().reshape(40, 4);
            try (Trainer trainer = model.newTrainer(sgd(loss))) {
                for (int i = 0, start = 0; i < sizes.length; start += sizes[i++]) {
                    NDArray x = all.get("{}:{}", start, start + sizes[i]);
                    Dataset data =
                            new ArrayDataset.Builder()
                                    .setData(x)
                                    .optLabels(x)
                                    .setSampling(sizes[i], false)
                                    .build();
                    batchNumber = i;
                    train(trainer, trainer.iterateDataset(data).iterator().next(), byHand);
                    if (name.endsWith("clipped")) {
                        NDArray weights = layer.getParameters().valueAt(0).getArray();
                        NDArray gradient = weights.getGradient();
                        gradient.divi(gradient.norm().getFloat());
                    }
                    if ((i + 1) % inAStep == 0 || i + 1 == sizes.length) {
                        trainer.step();
                    }
                }
                float weight = layer.getParameters().valueAt(0).getArray().getFloat(0, 1);
                System.out.println(name + " " + weight);
            } catch (EngineException e) {
                System.out.println(name + " " + e.getMessage());
            }
        }
    }

    private static void train(Trainer trainer, Batch batch, BinaryOperator<NDArray> byHand) {
        if (byHand == null) {
            EasyTrain.trainBatch(trainer, batch);
            return;
        }
        current = batch;
        try (GradientCollector collector = trainer.newGradientCollector()) {
            // They are alike, and a loop may ask for either first.
            NDList inputs = batchNumber % 2 == 0 ? batch.getData() : batch.getLabels();
            NDArray outputs = trainer.forward(inputs).head();
            collector.backward(byHand.apply(batch.getLabels().head(), outputs));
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
                stepAcrossEpochs(trainer, data);
                float output = trainer.evaluate(new NDList(x)).head().getFloat(0, 0);
                System.out.println("across-" + engine + " " + output);
            }
        }
    }

    /** The batch that a rank lacks is then not the step's last. */
    private static void stepAcrossEpochs(Trainer trainer, Dataset data) throws Exception {
        for (int epoch = 0; epoch < 2; epoch++) {
            for (Batch batch : trainer.iterateDataset(data)) {
                EasyTrain.trainBatch(trainer, batch);
            }
        }
        trainer.step();
    }
}
