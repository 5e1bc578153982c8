import ai.djl.Device;
import ai.djl.Model;
import ai.djl.basicmodelzoo.basic.Mlp;
import ai.djl.basicmodelzoo.cv.classification.ResNetV1;
import ai.djl.inference.Predictor;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Activation;
import ai.djl.nn.Block;
import ai.djl.nn.Parameter;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.nn.recurrent.LSTM;
import ai.djl.nn.transformer.TransformerEncoderBlock;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.EasyTrain;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.evaluator.Accuracy;
import ai.djl.training.listener.TrainingListener;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import ai.djl.translate.Translator;
import ai.djl.translate.TranslatorContext;
import ai.djl.util.RandomUtils;
import java.nio.charset.StandardCharsets;
import java.util.Random;
import java.util.Scanner;
import java.util.concurrent.Callable;
import java.util.stream.Stream;

/**
 * Ordinary DJL programs, for whichever engine is on the class path. The arguments are a workload,
 * such as djl-train-mlp, and the devices. It answers standard input as the other contenders do.
 */
public final class OrdinaryDjl {
    private static final int BATCH = 32;
    private static final int CLASSES = 10;
    private static final int WARM_UP_ROUNDS = 8; // For the JVM's compiler.
    private static final Random RANDOM = new Random(0);

    /** Returns what runs a round of so many steps, and gives a number that shows their work. */
    private interface Work {
        Callable<Float> of(int steps) throws Exception;
    }

    public static void main(String[] args) throws Exception {
        RandomUtils.RANDOM.setSeed(0); // It shuffles the data.
        String[] name = args[0].split("-");
        try (Model model = Model.newInstance(args[0])) {
            NDManager manager = model.getNDManager();
            if (name[1].equals("loose")) {
                play(steps -> loose(manager, steps));
                return;
            }
            Shape row = rowShape(name[2]);
            model.setBlock(network(name[2], row));
            try (Trainer trainer = model.newTrainer(config(args[1]))) {
                trainer.initialize(new Shape(BATCH).addAll(row));
                if (name[1].equals("train")) {
                    play(steps -> training(trainer, row, steps));
                    return;
                }
            }
            try (Predictor<float[], float[]> predictor = model.newPredictor(new OneRow(row))) {
                play(steps -> predicting(predictor, row, steps));
            }
        }
    }

    private static void play(Work work) throws Exception {
        Scanner requests = new Scanner(System.in, StandardCharsets.UTF_8);
        Callable<Float> round = work.of(requests.nextInt());
        for (int i = 0; i < WARM_UP_ROUNDS; i++) {
            round.call();
        }
        while (true) {
            long began = System.nanoTime();
            float result = round.call();
            System.out.println("result " + (System.nanoTime() - began) / 1e9 + " " + result);
            if (!requests.hasNextInt()) {
                return;
            }
            requests.nextInt();
        }
    }

    private static Callable<Float> training(Trainer trainer, Shape row, int steps) {
        NDManager manager = trainer.getManager();
        int rows = BATCH * steps;
        ArrayDataset data =
                new ArrayDataset.Builder()
                        .setData(normal(manager, new Shape(rows).addAll(row), 1))
                        .optLabels(manager.create(RANDOM.ints(rows, 0, CLASSES).toArray()))
                        .setSampling(BATCH, true)
                        .build();
        return () -> {
            EasyTrain.fit(trainer, 1, data, null);
            return trainer.getTrainingResult().getTrainLoss();
        };
    }

    private static Callable<Float> predicting(
            Predictor<float[], float[]> predictor, Shape row, int steps) {
        float[][] rows = Stream.generate(() -> normal(row, 1)).limit(8).toArray(float[][]::new);
        return () -> {
            float size = 0;
            for (int step = 0; step < steps; step++) {
                size += Math.abs(predictor.predict(rows[step % rows.length])[0]);
            }
            return size / steps;
        };
    }

    /** A step is 100 operations, and one read. */
    private static Callable<Float> loose(NDManager manager, int steps) {
        NDArray start = normal(manager, new Shape(64, 64), 1);
        NDArray weights = normal(manager, new Shape(64, 64), 0.2);
        return () -> {
            float size = 0;
            for (int step = 0; step < steps; step++) {
                try (NDManager scope = manager.newSubManager()) {
                    NDArray x = start.mul(0.5f);
                    x.attach(scope);
                    for (int i = 0; i < 24; i++) {
                        x = x.matMul(weights).mul(0.3f).add(start).tanh();
                    }
                    size = x.sub(start).abs().mean().getFloat();
                }
            }
            return size;
        };
    }

    private static DefaultTrainingConfig config(String devices) {
        Tracker rate = Tracker.fixed(1e-5f);
        return new DefaultTrainingConfig(Loss.softmaxCrossEntropyLoss())
                .optOptimizer(Optimizer.adam().optLearningRateTracker(rate).build())
                .optInitializer(
                        (manager, shape, type) ->
                                normal(
                                        manager,
                                        shape,
                                        Math.sqrt(1.0 * shape.head() / shape.size())),
                        Parameter.Type.WEIGHT)
                .addEvaluator(new Accuracy())
                .addTrainingListeners(TrainingListener.Defaults.basic())
                .optDevices(
                        Stream.of(devices.split(","))
                                .map(OrdinaryDjl::device)
                                .toArray(Device[]::new));
    }

    private static Shape rowShape(String network) {
        return switch (network) {
            case "mlp" -> new Shape(784);
            case "resnet18" -> new Shape(3, 32, 32);
            default -> new Shape(32, 128);
        };
    }

    private static Block network(String name, Shape row) {
        if (name.equals("mlp")) {
            return new Mlp(784, CLASSES, new int[] {256, 128});
        } else if (name.equals("resnet18")) {
            return ResNetV1.builder()
                    .setImageShape(row)
                    .setNumLayers(18)
                    .setOutSize(CLASSES)
                    .build();
        }
        Block body =
                name.equals("lstm")
                        ? LSTM.builder().setStateSize(128).setNumLayers(1).build()
                        : new TransformerEncoderBlock(128, 4, 512, 0, Activation::relu);
        return new SequentialBlock()
                .add(body)
                .addSingleton(x -> x.mean(new int[] {1}))
                .add(Linear.builder().setUnits(CLASSES).build());
    }

    private static Device device(String name) {
        String[] parts = name.split(":");
        return parts.length == 1 ? Device.cpu() : Device.of(parts[0], Integer.parseInt(parts[1]));
    }

    private static NDArray normal(NDManager manager, Shape shape, double deviation) {
        return manager.create(normal(shape, deviation), shape);
    }

    private static float[] normal(Shape shape, double deviation) {
        float[] values = new float[(int) shape.size()];
        for (int i = 0; i < values.length; i++) {
            values[i] = (float) (deviation * RANDOM.nextGaussian());
        }
        return values;
    }

    private record OneRow(Shape shape) implements Translator<float[], float[]> {
        @Override
        public NDList processInput(TranslatorContext context, float[] row) {
            return new NDList(context.getNDManager().create(row, shape));
        }

        @Override
        public float[] processOutput(TranslatorContext context, NDList output) {
            return output.head().toFloatArray();
        }
    }
}
