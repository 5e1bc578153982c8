package dev.trainbridge;

import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Activation;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.training.DefaultTrainingConfig;
import dev.trainbridge.training.EasyTrain;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.optimizer.Optimizer;
import dev.trainbridge.training.tracker.Tracker;
import java.nio.FloatBuffer;
import java.util.Arrays;
import java.util.Random;
import java.util.stream.DoubleStream;
import java.util.stream.IntStream;
import org.junit.jupiter.api.function.Executable;

/** A model and its trainer, with weights and data that are the same every time. */
public final class Rig implements AutoCloseable {
    public final Model model;
    public final NDManager manager;
    public final Trainer trainer;

    public Rig(String engine, Block block, DefaultTrainingConfig config) {
        model = Model.newInstance("rig", engine);
        model.setBlock(block);
        manager = model.getNDManager();
        trainer = model.newTrainer(config);
    }

    /** A classifier of rows of 4 into 3 classes. */
    public Rig(String engine, int devices) {
        this(engine, network(), config(Loss.softmaxCrossEntropyLoss(), devices));
    }

    public static SequentialBlock network() {
        return new SequentialBlock()
                .add(Linear.builder().setUnits(6).build())
                .add(Activation::sigmoid)
                .add(Linear.builder().setUnits(3).build());
    }

    public static DefaultTrainingConfig config(Loss loss, int devices) {
        return new DefaultTrainingConfig(loss)
                .optDevices(
                        IntStream.range(0, devices)
                                .mapToObj(i -> Device.of("cpu", i))
                                .toArray(Device[]::new))
                .optOptimizer(Optimizer.sgd().setLearningRateTracker(Tracker.fixed(0.3f)).build())
                .optInitializer(
                        (manager, shape, type) -> normal(manager, shape.getShape()).mul(0.5f),
                        Parameter.Type.WEIGHT);
    }

    public static NDArray normal(NDManager manager, long... sizes) {
        Shape shape = new Shape(sizes);
        Random random = new Random(shape.size());
        return manager.create(
                        DoubleStream.generate(random::nextGaussian).limit(shape.size()).toArray(),
                        shape)
                .toType(DataType.FLOAT32, false);
    }

    /** Checks that a call throws this type, with these words in its message. */
    public static <T extends Throwable> T assertRefused(
            Class<T> type, String words, Executable call) {
        T thrown = assertThrows(type, call);
        assertTrue(thrown.getMessage().contains(words), thrown.getMessage());
        return thrown;
    }

    public NDArray rows(int count) {
        return normal(manager, count, 4);
    }

    public NDArray classes(int count) {
        return manager.create(IntStream.range(0, count).map(row -> row * row % 5 % 3).toArray());
    }

    public Batch batch(NDArray x, NDArray... labels) {
        return new Batch(
                manager.newSubManager(), new NDList(x), new NDList(labels), 0, null, null, 0, 0);
    }

    public void train(NDArray x, NDArray... labels) {
        EasyTrain.trainBatch(trainer, batch(x, labels));
        trainer.step();
    }

    public void train(int count) {
        train(rows(count), classes(count));
    }

    /** Returns all the weights, one parameter after another. */
    public float[] weights() {
        FloatBuffer all = FloatBuffer.allocate(1 << 16);
        model.getBlock()
                .getParameters()
                .values()
                .forEach(parameter -> all.put(parameter.getArray().toFloatArray()));
        return Arrays.copyOf(all.array(), all.position());
    }

    @Override
    public void close() {
        trainer.close();
        model.close();
    }
}
