import ai.djl.Device;
import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.nn.recurrent.LSTM;
import ai.djl.nn.transformer.IdEmbedding;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.EasyTrain;
import ai.djl.training.GradientCollector;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.evaluator.Accuracy;
import ai.djl.training.listener.EvaluatorTrainingListener;
import ai.djl.training.listener.LoggingTrainingListener;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import ai.djl.translate.NoopTranslator;
import dev.trainbridge.djl.Trainbridge;
import java.lang.reflect.Proxy;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Map;
import org.slf4j.ILoggerFactory;
import org.slf4j.Logger;
import org.slf4j.helpers.NOP_FallbackServiceProvider;

/**
 * Trains a model of gpu(0) there, and then on two other GPUs. Prints its log and its weights. Then
 * prints where arrays are, and what is sent to them. The argument is a folder for Python's notes.
 */
public final class OnAnotherGpu extends NOP_FallbackServiceProvider {
    public static void main(String[] args) throws Exception {
        System.setProperty("slf4j.provider", OnAnotherGpu.class.getName());
        train(Device.gpu(0));
        train(Device.gpu(1), Device.gpu(2));
        try (NDManager manager = NDManager.newBaseManager(Device.gpu(1))) {
            moveAround(manager, Path.of(args[0], "census"));
            Path sent = Path.of(args[0], "sent");
            Trainbridge.fromPython("djl_models:uploads", Map.of("log", sent.toString()));
            useAgain(manager, sent);
            carryState(sent, Device.cpu());
            carryState(sent, Device.gpu(1), Device.gpu(2));
        }
    }

    @Override
    public ILoggerFactory getLoggerFactory() {
        Object logger =
                Proxy.newProxyInstance(
                        Logger.class.getClassLoader(),
                        new Class<?>[] {Logger.class},
                        (self, method, words) -> {
                            if (words != null && "Training on: {}.".equals(words[0])) {
                                System.out.println("log " + words[1]);
                            }
                            return method.getReturnType() == boolean.class ? false : null;
                        });
        return name -> (Logger) logger;
    }

    private static void train(Device... devices) throws Exception {
        Engine.getInstance().setRandomSeed(0);
        try (Model model = Model.newInstance("embedding", Device.gpu(0))) {
            IdEmbedding table =
                    new IdEmbedding.Builder().setDictionarySize(6).setEmbeddingSize(3).build();
            model.setBlock(new SequentialBlock().add(table).addSingleton(x -> x.squeeze(1)));
            NDArray ids = model.getNDManager().arange(6).toType(DataType.INT32, false);
            ArrayDataset data =
                    new ArrayDataset.Builder()
                            .setData(ids.reshape(6, 1))
                            .optLabels(ids.mod(3))
                            .setSampling(6, false)
                            .build();
            Tracker rate = Tracker.fixed(9);
            DefaultTrainingConfig config =
                    new DefaultTrainingConfig(Loss.softmaxCrossEntropyLoss())
                            .optOptimizer(Optimizer.sgd().setLearningRateTracker(rate).build())
                            .optDevices(devices)
                            .addEvaluator(new Accuracy())
                            .addTrainingListeners(new EvaluatorTrainingListener())
                            .addTrainingListeners(new LoggingTrainingListener());
            try (Trainer trainer = model.newTrainer(config)) {
                trainer.initialize(new Shape(1, 1));
                EasyTrain.fit(trainer, 4, data, data);
                NDArray weights = table.getParameters().valueAt(0).getArray();
                System.out.println("weights " + Arrays.toString(weights.toFloatArray()));
                System.out.println("accuracy " + accuracyOf(trainer));
            }
        }
    }

    private static void moveAround(NDManager manager, Path census) throws Exception {
        NDArray x = manager.ones(new Shape(77, 77));
        x.setRequiresGradient(true);
        try (GradientCollector collector = Engine.getInstance().newGradientCollector()) {
            collector.backward(x.matMul(x).sum());
        }
        NDArray moved = x.getGradient().get(":11").add(1).toDevice(Device.gpu(2), false).mul(2);
        NDArray home = moved.get(":7").toDevice(Device.cpu(), false).add(1);
        System.out.println("value " + home.mul(1).mean().getFloat() + " " + home.getDevice());
        Trainbridge.fromPython("djl_models:census", Map.of("log", census.toString()));
        Files.readAllLines(census).forEach(line -> System.out.println("resident " + line));
    }

    /** A data set, a constant in a block, and a state that goes from one prediction to the next. */
    private static void useAgain(NDManager manager, Path sent) throws Exception {
        NDArray constant = manager.randomNormal(new Shape(600, 10));
        NDArray rows = manager.randomNormal(new Shape(32, 600));
        ArrayDataset data =
                new ArrayDataset.Builder()
                        .setData(rows)
                        .optLabels(manager.zeros(new Shape(32, 600)))
                        .setSampling(8, true)
                        .build();
        try (Model model = Model.newInstance("again", Device.gpu(1))) {
            model.setBlock(
                    new SequentialBlock()
                            .addSingleton(x -> x.matMul(constant))
                            .add(Linear.builder().setUnits(600).build()));
            DefaultTrainingConfig config =
                    new DefaultTrainingConfig(Loss.l2Loss())
                            .optDevices(new Device[] {Device.gpu(1), Device.gpu(2)});
            try (Trainer trainer = model.newTrainer(config)) {
                trainer.initialize(new Shape(1, 600));
                EasyTrain.fit(trainer, 1, data, null);
                Files.delete(sent);
                EasyTrain.fit(trainer, 1, data, null);
                System.out.println("sent " + Files.readString(sent).replace('\n', ' '));
            }
            try (var predictor = model.newPredictor(new NoopTranslator())) {
                NDList state = predictor.predict(new NDList(rows));
                Files.delete(sent);
                predictor.predict(predictor.predict(state)).head().sum().getFloat();
                System.out.println("sent " + Files.readString(sent).replace('\n', ' '));
                NDList onHost = new NDList(rows.get(":9").toDevice(Device.cpu(), false));
                Files.delete(sent);
                for (int i = 0; i < 3; i++) {
                    predictor.predict(onHost);
                }
                System.out.println("sent " + Files.readString(sent).replace('\n', ' '));
            }
        }
    }

    /** An LSTM's state goes from each batch to the next, and is cut off before or inside it. */
    private static void carryState(Path sent, Device... devices) throws Exception {
        try (Model model = Model.newInstance("state", devices[0])) {
            LSTM lstm =
                    LSTM.builder().setStateSize(70).setNumLayers(1).optReturnState(true).build();
            lstm.setInitializer(
                    (manager, shape, type) ->
                            manager.arange((float) shape.size()).sin().div(9).reshape(shape),
                    parameter -> true);
            model.setBlock(lstm);
            NDManager manager = model.getNDManager();
            NDArray x = manager.arange(65f * 2 * 3).cos().reshape(65, 2, 3);
            NDArray hidden = manager.zeros(new Shape(1, 65, 70));
            NDArray cell = hidden;
            try (Trainer trainer =
                    model.newTrainer(
                            new DefaultTrainingConfig(Loss.l2Loss()).optDevices(devices))) {
                trainer.initialize(x.getShape());
                for (int step = 0; step < 4; step++) {
                    if (step == 2) {
                        Files.delete(sent);
                    }
                    try (GradientCollector collector = trainer.newGradientCollector()) {
                        NDList outputs =
                                trainer.forward(new NDList(x, hidden, cell.stopGradient()));
                        collector.backward(outputs.head().square().mean());
                        hidden = outputs.get(1);
                        cell = outputs.get(2);
                    }
                    trainer.step();
                    hidden = hidden.stopGradient();
                }
                System.out.println("carried " + Files.readString(sent).replace('\n', ' '));
                NDArray both = hidden.concat(cell).get(":, ::16, :2");
                System.out.println("state " + Arrays.toString(both.toFloatArray()));
            }
        }
    }

    private static float accuracyOf(Trainer trainer) {
        return trainer.getTrainingResult().getValidateEvaluation("Accuracy");
    }
}
