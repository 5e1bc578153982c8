import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.EasyTrain;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.Batch;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import ai.djl.translate.Batchifier;
import dev.trainbridge.djl.Trainbridge;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.Scanner;

/**
 * A Hugging Face classifier from DJL. The arguments are the folder of the model and the data, and
 * the rate. It answers standard input as the other contenders do.
 */
public final class PretrainedStep {
    private static final int BATCHES = 8;

    public static void main(String[] args) throws Exception {
        Tracker rate = Tracker.fixed(Float.parseFloat(args[1]));
        var config =
                new DefaultTrainingConfig(Loss.softmaxCrossEntropyLoss())
                        .optOptimizer(Optimizer.adam().optLearningRateTracker(rate).build());
        try (Model model = Model.newInstance("pretrained")) {
            model.setBlock(Trainbridge.fromPretrained(args[0], "text-classification", Map.of()));
            NDArray y = read(model.getNDManager(), Path.of(args[0], "y")).reshape(BATCHES, -1);
            NDArray x = read(model.getNDManager(), Path.of(args[0], "x"));
            try (Trainer trainer = model.newTrainer(config)) {
                play(trainer, x.reshape(BATCHES, y.size(1), -1), y);
            }
        }
    }

    private static void play(Trainer trainer, NDArray x, NDArray y) {
        Scanner requests = new Scanner(System.in, StandardCharsets.UTF_8);
        int done = 0;
        while (requests.hasNextInt()) {
            int end = done + requests.nextInt();
            long began = System.nanoTime();
            while (done < end) {
                try (Batch batch = batch(x, y, done++ % BATCHES)) {
                    EasyTrain.trainBatch(trainer, batch);
                    trainer.step();
                }
            }
            double seconds = (System.nanoTime() - began) / 1e9;
            try (Batch first = batch(x, y, 0)) {
                NDList logits = trainer.evaluate(first.getData());
                float loss = trainer.getLoss().evaluate(first.getLabels(), logits).getFloat();
                System.out.println("result " + seconds + " " + loss);
            }
        }
    }

    private static Batch batch(NDArray x, NDArray y, int index) {
        NDManager manager = x.getManager().newSubManager();
        NDList data = new NDList(x.get(manager, index));
        NDList labels = new NDList(y.get(manager, index));
        return new Batch(
                manager, data, labels, (int) y.size(1), Batchifier.STACK, Batchifier.STACK, 0, 0);
    }

    private static NDArray read(NDManager manager, Path file) throws IOException {
        byte[] bytes = Files.readAllBytes(file);
        Shape all = new Shape(bytes.length / Float.BYTES);
        return manager.create(ByteBuffer.wrap(bytes), all, DataType.FLOAT32);
    }
}
