import dev.trainbridge.Model;
import dev.trainbridge.basicmodelzoo.basic.Mlp;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Activation;
import dev.trainbridge.training.DefaultTrainingConfig;
import dev.trainbridge.training.TrainingConfig;
import dev.trainbridge.training.TrainingResult;
import dev.trainbridge.training.dataset.ArrayDataset;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.dataset.Dataset;
import dev.trainbridge.training.dataset.RandomAccessDataset;
import dev.trainbridge.training.evaluator.Accuracy;
import dev.trainbridge.training.hyperparameter.EasyHpo;
import dev.trainbridge.training.hyperparameter.param.HpCategorical;
import dev.trainbridge.training.hyperparameter.param.HpFloat;
import dev.trainbridge.training.hyperparameter.param.HpInt;
import dev.trainbridge.training.hyperparameter.param.HpSet;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.optimizer.Optimizer;
import dev.trainbridge.training.tracker.Tracker;
import dev.trainbridge.translate.NoopTranslator;
import dev.trainbridge.util.Pair;
import java.io.IOException;
import java.io.InputStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.List;
import java.util.stream.Stream;
import java.util.zip.GZIPInputStream;

/**
 * Searches for a digit classifier. Its arguments are ENGINE, a folder, and the number of trials.
 */
public final class DigitsSearch extends EasyHpo {
    private static final long serialVersionUID = 1L;
    private static final int PIXELS = 64;
    private static final int TRAINING_ROWS = 1400;

    private final String[] args;

    private DigitsSearch(String[] args) {
        this.args = args;
    }

    public static void main(String[] args) throws Exception {
        Engine.getEngine(args[0]).setRandomSeed(0);
        DigitsSearch search = new DigitsSearch(args);
        Pair<Model, TrainingResult> best = search.fit();
        try (Model model = best.getKey()) {
            Batch test =
                    search.getDataset(Dataset.Usage.TEST)
                            .getData(model.getNDManager())
                            .iterator()
                            .next();
            NDArray guesses =
                    model.newPredictor(new NoopTranslator())
                            .predict(test.getData())
                            .head()
                            .argMax(1);
            System.out.println(
                    "In its trial: " + best.getValue().getValidateEvaluation("Accuracy"));
            System.out.println(
                    "Validation accuracy: "
                            + guesses.eq(test.getLabels().head()).mean().getFloat());
        }
    }

    @Override
    protected HpSet setupHyperParams() {
        return new HpSet(
                "digits",
                List.of(
                        new HpFloat("rate", 1e-3f, 1e-1f, true),
                        new HpInt("units", 16, 129),
                        new HpCategorical<>("activation", List.of("relu", "tanh"))));
    }

    @Override
    protected Model buildModel(HpSet values) {
        int[] units = {(Integer) values.getHParam("units").random()};
        boolean relu = values.getHParam("activation").random().equals("relu");
        Model model = Model.newInstance("digits", args[0]);
        model.setBlock(new Mlp(PIXELS, 10, units, relu ? Activation::relu : Activation::tanh));
        return model;
    }

    @Override
    protected TrainingConfig setupTrainingConfig(HpSet values) {
        Tracker rate = Tracker.fixed((Float) values.getHParam("rate").random());
        return new DefaultTrainingConfig(Loss.softmaxCrossEntropyLoss())
                .optOptimizer(Optimizer.adam().optLearningRateTracker(rate).build())
                .addEvaluator(new Accuracy())
                .addTrainingListeners(TrainingListener.Defaults.logging());
    }

    /** Reads the UCI digits that the jar carries for the demo. */
    @Override
    protected RandomAccessDataset getDataset(Dataset.Usage usage) throws IOException {
        try (InputStream file =
                new GZIPInputStream(Model.class.getResourceAsStream("demo/digits.csv.gz"))) {
            String[] cells =
                    new String(file.readAllBytes(), StandardCharsets.UTF_8).split("[,\\s]+");
            boolean training = usage == Dataset.Usage.TRAIN;
            NDArray rows =
                    NDManager.newBaseManager(args[0])
                            .create(Stream.of(cells).mapToInt(Integer::parseInt).toArray())
                            .reshape(-1, PIXELS + 1)
                            .get(training ? ":{}" : "{}:", TRAINING_ROWS);
            return new ArrayDataset.Builder()
                    .setData(rows.get(":, :-1").div(16))
                    .optLabels(rows.get(":, -1"))
                    .setSampling(training ? 100 : 1000, training)
                    .build();
        }
    }

    @Override
    protected Shape inputShape(HpSet values) {
        return new Shape(1, PIXELS);
    }

    @Override
    protected int numEpochs(HpSet values) {
        return 8;
    }

    @Override
    protected int numHyperParameterTests() {
        return Integer.parseInt(args[2]);
    }

    @Override
    protected Integer numParallelTests() {
        return 2;
    }

    @Override
    protected Path storage() {
        return Path.of(args[1]);
    }
}
