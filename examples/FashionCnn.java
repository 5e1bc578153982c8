import dev.trainbridge.Device;
import dev.trainbridge.Model;
import dev.trainbridge.basicdataset.cv.classification.FashionMnist;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.modality.cv.transform.ToTensor;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Activation;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.Blocks;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.nn.convolutional.Conv2d;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.nn.norm.Dropout;
import dev.trainbridge.nn.pooling.Pool;
import dev.trainbridge.training.DefaultTrainingConfig;
import dev.trainbridge.training.EasyTrain;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.dataset.Dataset;
import dev.trainbridge.training.evaluator.Accuracy;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.optimizer.Optimizer;
import dev.trainbridge.training.tracker.Tracker;
import java.util.stream.Stream;

/** Trains a two-layer CNN on Fashion-MNIST. Its arguments are ENGINE and then the devices. */
public final class FashionCnn {
    private static final int EPOCHS = 6;
    private static final int BATCH_SIZE = 128;

    public static void main(String[] args) throws Exception {
        Engine.getEngine(args[0]).setRandomSeed(0);
        Device[] devices = Stream.of(args).skip(1).map(Device::fromName).toArray(Device[]::new);
        FashionMnist train = images(Dataset.Usage.TRAIN);
        train.prepare();
        int updates = (int) (EPOCHS * train.size() / BATCH_SIZE);
        Tracker rate =
                Tracker.cosine()
                        .setBaseValue(2e-3f)
                        .optFinalValue(0)
                        .setMaxUpdates(updates)
                        .build();
        DefaultTrainingConfig config =
                new DefaultTrainingConfig(Loss.softmaxCrossEntropyLoss())
                        .optDevices(devices)
                        .optOptimizer(Optimizer.adam().optLearningRateTracker(rate).build())
                        .addEvaluator(new Accuracy())
                        .addTrainingListeners(TrainingListener.Defaults.logging());
        try (Model model = Model.newInstance("fashion", args[0])) {
            model.setBlock(network());
            try (Trainer trainer = model.newTrainer(config)) {
                EasyTrain.fit(trainer, EPOCHS, train, images(Dataset.Usage.TEST));
                System.out.println(
                        "Test accuracy: "
                                + trainer.getTrainingResult().getValidateEvaluation("Accuracy"));
            }
        }
    }

    private static FashionMnist images(Dataset.Usage usage) {
        return FashionMnist.builder()
                .optUsage(usage)
                .addTransform(new ToTensor())
                .setSampling(BATCH_SIZE, true)
                .build();
    }

    private static Block network() {
        SequentialBlock network = new SequentialBlock();
        for (int filters : new int[] {32, 64}) {
            network.add(
                    Conv2d.builder()
                            .setKernelShape(new Shape(3, 3))
                            .optPadding(new Shape(1, 1))
                            .setFilters(filters)
                            .build());
            network.add(Pool.maxPool2dBlock(new Shape(2, 2))).add(Activation::relu);
        }
        return network.add(Blocks.batchFlattenBlock())
                .add(Linear.builder().setUnits(128).build())
                .add(Activation::relu)
                .add(Dropout.builder().optRate(0.2f).build())
                .add(Linear.builder().setUnits(10).build());
    }
}
