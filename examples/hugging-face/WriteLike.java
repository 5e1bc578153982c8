import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.huggingface.tokenizers.HuggingFaceTokenizer;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDManager;
import ai.djl.training.EasyTrain;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.listener.TrainingListener;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import dev.trainbridge.djl.Trainbridge;
import dev.trainbridge.djl.TrainbridgeConfig;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Map;

/**
 * Trains a LoRA adapter, so that a language model writes like a text. Its arguments are a model's
 * name or folder, the text's file, the folder to save the adapter in, and a prompt.
 */
public final class WriteLike {
    private static final String TASK = "text-generation";
    private static final int TOKENS = 64;
    private static final int ROWS = 4;

    public static void main(String[] args) throws Exception {
        Engine.getInstance().setRandomSeed(0);
        long[] ids = tokens(args[0], Files.readString(Path.of(args[1])).replaceAll("\\s+", " "));
        var config =
                new TrainbridgeConfig(Trainbridge.pretrainedLoss(TASK))
                        .optClipGradNorm(1)
                        .optOptimizer(
                                Optimizer.adamW()
                                        .optLearningRateTracker(Tracker.fixed(3e-3f))
                                        .build())
                        .addTrainingListeners(TrainingListener.Defaults.basic());
        try (Model model = Model.newInstance("writer")) {
            model.setBlock(Trainbridge.fromPretrained(args[0], TASK, Map.of("lora", 8)));
            NDManager manager = model.getNDManager();
            NDArray rows = manager.create(Arrays.copyOf(ids, ids.length / TOKENS * TOKENS));
            long held = Math.max(1, ids.length / TOKENS / 10);
            Dataset validation = dataset(rows.reshape(-1, TOKENS).get("{}:", -held));
            Dataset train = dataset(rows.reshape(-1, TOKENS).get(":{}", -held));
            try (Trainer trainer = model.newTrainer(config)) {
                report("Before", trainer, validation, args[3]);
                EasyTrain.fit(trainer, 1, train, null);
                report("After", trainer, validation, args[3]);
            }
            Trainbridge.savePretrained(model, Path.of(args[2]));
        }
    }

    private static long[] tokens(String source, String text) throws IOException {
        var builder = HuggingFaceTokenizer.builder().optTruncation(false).optPadding(false);
        try (HuggingFaceTokenizer tokenizer =
                Files.isDirectory(Path.of(source))
                        ? builder.optTokenizerPath(Path.of(source)).build()
                        : builder.optTokenizerName(source).build()) {
            return tokenizer.encode(text).getIds();
        }
    }

    /** The labels are the ids themselves. The loss scores each place on the next one. */
    private static Dataset dataset(NDArray rows) {
        return new ArrayDataset.Builder()
                .setData(rows)
                .optLabels(rows)
                .setSampling(ROWS, true)
                .build();
    }

    private static void report(String when, Trainer trainer, Dataset validation, String prompt)
            throws Exception {
        EasyTrain.evaluateDataset(trainer, validation);
        trainer.notifyListeners(listener -> listener.onEpoch(trainer));
        double perplexity = Math.exp(trainer.getTrainingResult().getValidateLoss());
        Map<String, ?> options = Map.of("max_new_tokens", 20, "no_repeat_ngram_size", 2);
        String text = Trainbridge.generate(trainer.getModel(), prompt, options);
        System.out.printf("%s: perplexity %.1f. %s%s%n", when, perplexity, prompt, text);
    }
}
