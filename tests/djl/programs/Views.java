import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.index.NDIndex;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.core.Linear;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.GradientCollector;
import ai.djl.training.Trainer;
import ai.djl.training.initializer.Initializer;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import java.util.ArrayList;
import java.util.List;
import java.util.Random;

/** Takes views of views at random, edits and closes them, and prints what each array then holds. */
public final class Views {
    public static void main(String[] args) {
        try (NDManager manager = NDManager.newBaseManager()) {
            for (int seed = 0; seed < 60; seed++) {
                print("views/loose", digest(walk(manager.arange(24f), new Random(seed))));
            }
            for (int seed = 0; seed < 8; seed++) {
                NDArray x = manager.arange(24f);
                x.setRequiresGradient(true);
                try (GradientCollector collector = Engine.getInstance().newGradientCollector()) {
                    NDArray y = x.add(1);
                    y.reshape(4, 6).get(seed % 4 + ", 1::2").muli(3);
                    y.reshape(2, 12).transpose().get(seed % 3).muli(2);
                    collector.backward(y.square().sum());
                }
                print("views/of-a-gradient", digest(walk(x.getGradient(), new Random(seed))));
                print("views/of-a-gradient", digest(List.of(x.getGradient())));
            }
            inTraining(manager);
        }
    }

    private static List<NDArray> walk(NDArray first, Random random) {
        List<NDArray> open = new ArrayList<>(List.of(first, first.reshape(2, 3, 4)));
        for (int move = 0; move < 14; move++) {
            NDArray x = open.get(open.size() - 1 - random.nextInt(Math.min(open.size(), 4)));
            int kind = random.nextInt(10);
            if (kind < 6 && x.size() > 1) {
                open.add(select(x, random));
            } else if (kind == 9 && open.size() > 2) {
                open.remove(random.nextInt(open.size())).close();
            } else if (kind == 8 && !x.isScalar()) {
                x.set(new NDIndex(0), move);
            } else {
                x.muli(-1).addi(move);
            }
        }
        return open;
    }

    private static NDArray select(NDArray x, Random random) {
        int rank = x.getShape().dimension();
        int axis = random.nextInt(rank);
        String before = ":, ".repeat(axis);
        return switch (random.nextInt(12)) {
            case 0 -> x.get(before + random.nextInt((int) x.size(axis)));
            case 1 -> x.get(before + x.size(axis) / 2 + ":");
            case 2 -> x.get(before + "::2");
            case 3 -> x.get("..., -1");
            case 4 -> x.get(x.getManager().create(new long[] {0}));
            case 5 -> x.transpose();
            case 6 -> x.swapAxes(axis, rank - 1);
            case 7 -> x.flatten();
            case 8 -> x.reshape(x.size() % 2 == 0 ? 2 : 1, -1);
            case 9 -> x.expandDims(axis);
            case 10 -> x.split(x.size(axis), axis).get((int) x.size(axis) - 1);
            default -> x.stopGradient();
        };
    }

    /** Keeps one row of the weights fixed, sets another, and watches a third. */
    private static void inTraining(NDManager manager) {
        Optimizer sgd = Optimizer.sgd().setLearningRateTracker(Tracker.fixed(1)).build();
        try (Model model = Model.newInstance("views")) {
            model.setBlock(Linear.builder().setUnits(3).optBias(false).build());
            model.getBlock().setInitializer(Initializer.ONES, "weight");
            DefaultTrainingConfig config = new DefaultTrainingConfig(Loss.l2Loss());
            try (Trainer trainer = model.newTrainer(config.optOptimizer(sgd))) {
                trainer.initialize(new Shape(1, 2));
                NDArray weight = model.getBlock().getParameters().valueAt(0).getArray();
                NDArray watched = weight.get(2);
                for (int step = 0; step < 2; step++) {
                    try (GradientCollector collector = trainer.newGradientCollector()) {
                        NDList input = new NDList(manager.arange(8f).reshape(4, 2));
                        collector.backward(trainer.forward(input).head().sum());
                    }
                    weight.getGradient().get(0).muli(0);
                    trainer.step();
                    weight.get(1).addi(100);
                    print("views/in-training", digest(List.of(watched, weight)));
                }
            }
        }
    }

    private static long digest(List<NDArray> arrays) {
        long sum = 0;
        for (NDArray array : arrays) {
            for (float value : array.toFloatArray()) {
                sum = Math.floorMod(31 * sum + (long) value, 997);
            }
        }
        return sum;
    }

    private static void print(String name, long digest) {
        System.out.println("result " + name + " " + digest);
    }
}
