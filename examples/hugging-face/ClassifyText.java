import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.huggingface.tokenizers.Encoding;
import ai.djl.huggingface.tokenizers.HuggingFaceTokenizer;
import ai.djl.ndarray.NDManager;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.EasyTrain;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.evaluator.Accuracy;
import ai.djl.training.listener.TrainingListener;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import dev.trainbridge.djl.Trainbridge;
import java.io.IOException;
import java.io.Reader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.stream.Stream;
import org.apache.commons.csv.CSVFormat;
import org.apache.commons.csv.CSVRecord;

/**
 * Fine-tunes a text classifier on a CSV file with the columns text and label. Its arguments are a
 * model's name or folder, that file, and the folder to save in.
 */
public final class ClassifyText {
    private static final int EPOCHS = 2;
    private static final int TOKENS = 32;

    public static void main(String[] args) throws Exception {
        Engine.getInstance().setRandomSeed(0);
        List<CSVRecord> rows = read(Path.of(args[1]));
        Collections.shuffle(rows, new Random(0));
        List<String> labels = rows.stream().map(r -> r.get("label")).distinct().sorted().toList();
        Map<Integer, String> names = new HashMap<>();
        labels.forEach(label -> names.put(names.size(), label));
        var config =
                new DefaultTrainingConfig(Loss.softmaxCrossEntropyLoss())
                        .optOptimizer(
                                Optimizer.adamW()
                                        .optLearningRateTracker(Tracker.fixed(5e-5f))
                                        .build())
                        .addEvaluator(new Accuracy())
                        .addTrainingListeners(TrainingListener.Defaults.basic());
        try (Model model = Model.newInstance("classifier");
                HuggingFaceTokenizer tokenizer = tokenizer(args[0])) {
            model.setBlock(
                    Trainbridge.fromPretrained(
                            args[0], "text-classification", Map.of("id2label", names)));
            NDManager manager = model.getNDManager();
            int held = rows.size() / 5;
            Dataset validation = dataset(manager, tokenizer, rows.subList(0, held), labels);
            Dataset train = dataset(manager, tokenizer, rows.subList(held, rows.size()), labels);
            try (Trainer trainer = model.newTrainer(config)) {
                EasyTrain.fit(trainer, EPOCHS, train, validation);
                float accuracy = trainer.getTrainingResult().getValidateEvaluation("Accuracy");
                System.out.println("Validation accuracy: " + accuracy);
            }
            Trainbridge.savePretrained(model, Path.of(args[2]));
        }
    }

    private static List<CSVRecord> read(Path file) throws IOException {
        try (Reader text = Files.newBufferedReader(file)) {
            return CSVFormat.DEFAULT.builder().setHeader().get().parse(text).getRecords();
        }
    }

    private static HuggingFaceTokenizer tokenizer(String source) throws IOException {
        var builder = HuggingFaceTokenizer.builder().optMaxLength(TOKENS).optPadToMaxLength();
        return Files.isDirectory(Path.of(source))
                ? builder.optTokenizerPath(Path.of(source)).build()
                : builder.optTokenizerName(source).build();
    }

    private static Dataset dataset(
            NDManager manager,
            HuggingFaceTokenizer tokenizer,
            List<CSVRecord> rows,
            List<String> labels) {
        Encoding[] texts = tokenizer.batchEncode(rows.stream().map(r -> r.get("text")).toList());
        long[][] ids = Stream.of(texts).map(Encoding::getIds).toArray(long[][]::new);
        long[][] masks = Stream.of(texts).map(Encoding::getAttentionMask).toArray(long[][]::new);
        int[] classes = rows.stream().mapToInt(r -> labels.indexOf(r.get("label"))).toArray();
        return new ArrayDataset.Builder()
                .setData(manager.create(ids), manager.create(masks))
                .optLabels(manager.create(classes))
                .setSampling(16, true)
                .build();
    }
}
