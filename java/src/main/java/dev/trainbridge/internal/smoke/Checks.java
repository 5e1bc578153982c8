package dev.trainbridge.internal.smoke;

import dev.trainbridge.Device;
import dev.trainbridge.Model;
import dev.trainbridge.engine.DataException;
import dev.trainbridge.engine.GradientException;
import dev.trainbridge.internal.training.Access;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.index.NDIndex;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.AbstractBlock;
import dev.trainbridge.nn.Parameter;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.training.DefaultTrainingConfig;
import dev.trainbridge.training.EasyTrain;
import dev.trainbridge.training.ParameterStore;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.loss.Loss;
import dev.trainbridge.training.optimizer.Optimizer;
import dev.trainbridge.training.tracker.Tracker;
import dev.trainbridge.util.PairList;
import java.util.Arrays;
import java.util.List;
import java.util.function.Consumer;
import java.util.stream.Stream;

/** The Java half of {@code trainbridge smoke}. Its arguments are ENGINE DEVICES. */
public final class Checks {
    private static final int INPUTS = 8;
    private static final int CLASSES = 5;
    private static final Shape WEIGHT = new Shape(CLASSES, INPUTS);

    private final String engine;
    private final Device[] devices;
    private final String reducer;
    private final NDManager manager;
    private final NDArray first;
    private final NDArray rows;

    private Checks(String engine, Device[] devices, String reducer) {
        this.reducer = reducer;
        this.engine = engine;
        this.devices = devices;
        manager = NDManager.newBaseManager(engine);
        manager.getEngine().setRandomSeed(0);
        first = manager.randomNormal(WEIGHT);
        rows = manager.randomUniform(-0.9f, 0.9f, new Shape(3L * devices.length - 1, INPUTS));
    }

    public static void main(String[] args) {
        Device[] devices =
                Stream.of(args[1].split(",")).map(Device::fromName).toArray(Device[]::new);
        // CPU devices share one set of weights, unless the reducer is "copy".
        List<Checks> checks =
                Stream.of("auto", "copy")
                        .map(reducer -> new Checks(args[0], devices, reducer))
                        .toList();
        run("devices_match_one", checks, Checks::devicesMatchOne);
        run("replicas_stay_identical", checks, Checks::replicasStayIdentical);
        run("a_workers_error_surfaces", checks, Checks::workersErrorSurfaces);
        run("the_gradient_check_fires", checks, Checks::gradientCheckFires);
    }

    private static void run(String name, List<Checks> all, Consumer<Checks> check) {
        String reducer = "";
        try {
            for (Checks checks : all) {
                reducer = checks.reducer;
                check.accept(checks);
            }
            System.out.println("pass\t" + name);
        } catch (RuntimeException | AssertionError e) {
            String failure = "with the " + reducer + " reducer, " + e;
            System.out.println("fail\t" + name + "\t" + failure.replaceAll("\\s+", " "));
        }
    }

    private void devicesMatchOne() {
        NDArray alone = weightsAfter(1, this::trainTwice).get(0);
        float moved = alone.sub(first).abs().max().getFloat();
        float apart =
                weightsAfter(devices.length, this::trainTwice)
                        .get(0)
                        .sub(alone)
                        .abs()
                        .max()
                        .getFloat();
        require(apart < 1e-3 * moved, "weights that moved by " + moved + " differ by " + apart);
    }

    private void replicasStayIdentical() {
        NDArray each = weightsAfter(devices.length, this::trainTwice);
        require(each.eq(each.get(0)).all().getBoolean(), "they differ");
    }

    private void workersErrorSurfaces() {
        Device last = devices[devices.length - 1];
        String name = last.getDeviceType() + ":" + last.getDeviceId();
        weightsAfter(
                devices.length,
                trainer -> {
                    String message =
                            thrown(DataException.class, () -> train(trainer, spoilt(0, 99)));
                    require(message.contains(name), "it names the wrong device: " + message);
                    trainTwice(trainer);
                });
    }

    private void gradientCheckFires() {
        NDArray each =
                weightsAfter(
                        devices.length,
                        trainer ->
                                thrown(
                                        GradientException.class,
                                        () -> train(trainer, spoilt(1, Float.NaN))));
        require(each.eq(first).all().getBoolean(), "the refused step changed the weights");
    }

    private NDArray spoilt(int column, float value) {
        NDArray copy = rows.duplicate();
        copy.set(new NDIndex("-1, {}", column), value);
        return copy;
    }

    private void trainTwice(Trainer trainer) {
        train(trainer, rows);
        train(trainer, rows.get(":1"));
    }

    private void train(Trainer trainer, NDArray x) {
        NDList labels = new NDList(manager.arange((int) x.size(0)).mod(CLASSES));
        EasyTrain.trainBatch(
                trainer, new Batch(manager, new NDList(x), labels, 0, null, null, 0, 0));
        trainer.step();
    }

    /**
     * Returns each replica's weights, after an action on a new trainer of the first few devices.
     */
    private NDArray weightsAfter(int count, Consumer<Trainer> action) {
        try (Model model = Model.newInstance("smoke", engine)) {
            model.setBlock(new Layer(first.duplicate()));
            DefaultTrainingConfig config =
                    new DefaultTrainingConfig(Loss.softmaxCrossEntropyLoss())
                            .optOptimizer(
                                    Optimizer.sgd()
                                            .setLearningRateTracker(Tracker.fixed(0.5f))
                                            .build())
                            .optDevices(Arrays.copyOf(devices, count));
            Access.OPTIONS.of(config).put("reducer", reducer);
            Trainer trainer = model.newTrainer(config);
            action.accept(trainer);
            return trainer.evaluate(new NDList(manager.zeros(new Shape(count, INPUTS)))).head();
        }
    }

    private static String thrown(Class<? extends RuntimeException> kind, Runnable call) {
        try {
            call.run();
        } catch (RuntimeException e) {
            require(kind.isInstance(e), e.toString());
            return e.getMessage();
        }
        throw new AssertionError("no " + kind.getSimpleName() + " was thrown");
    }

    private static void require(boolean holds, String complaint) {
        if (!holds) {
            throw new AssertionError(complaint);
        }
    }

    /** Classifies in training, and otherwise returns its device's own weight for each row. */
    private static final class Layer extends AbstractBlock {
        private final Parameter weight;

        Layer(NDArray values) {
            weight = addParameter(Parameter.builder().setName("weight").optArray(values).build());
        }

        @Override
        protected NDList forwardInternal(
                ParameterStore store,
                NDList inputs,
                boolean training,
                PairList<String, Object> params) {
            NDArray x = inputs.head();
            if (!training) {
                // What does not depend on the rows would be computed by the first device alone.
                return new NDList(x.expandDims(1).add(weight.getArray()));
            }
            // An index that is computed from the data can be found out of range only on a device.
            NDArray looked = weight.getArray().get(x.get(":, 0").abs().floor());
            return Linear.linear(x.add(looked), weight.getArray());
        }

        @Override
        public Shape[] getOutputShapes(Shape[] shapes) {
            return new Shape[] {new Shape(shapes[0].get(0), CLASSES)};
        }
    }
}
