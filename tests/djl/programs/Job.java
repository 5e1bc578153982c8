import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.Shape;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.GradientCollector;
import ai.djl.training.Trainer;
import ai.djl.training.loss.Loss;
import dev.trainbridge.djl.Trainbridge;
import java.util.Locale;
import java.util.Map;

/** Runs other programs as they are, on each rank of a job, and then gives the ranks other data. */
public final class Job {
    public static void main(String[] args) throws Exception {
        Loops.main(
                new String[] {
                    "1", args[0], "nag", "edited-gradients", "own-optimizer", "statistics"
                });
        HandLoop.main(new String[] {Trainbridge.ENGINE_NAME, "2"});
        try (Model model = Model.newInstance("too small to share")) {
            model.setBlock(
                    Trainbridge.fromPython(
                            "torch.nn:BatchNorm1d", Map.of("num_features", 1, "momentum", 1)));
            try (Trainer trainer = model.newTrainer(new DefaultTrainingConfig(Loss.l2Loss()))) {
                train(trainer, model.getNDManager().arange(3f).reshape(3, 1));
                NDArray variance = model.getBlock().getParameters().get("running_var").getArray();
                System.out.printf(Locale.ROOT, "variance %.3f%n", variance.getFloat());
            }
        }
        try (Model model = Model.newInstance("witnessed")) {
            model.setBlock(
                    Trainbridge.fromPython("djl_models:witness", Map.of("log", args[0] + "/rows")));
            try (Trainer trainer = model.newTrainer(new DefaultTrainingConfig(Loss.l2Loss()))) {
                NDArray x = model.getNDManager().ones(new Shape(13, 4));
                train(trainer, x);
                try {
                    train(trainer, x.add(Trainbridge.getRank(trainer)));
                } catch (IllegalArgumentException e) {
                    System.out.println(e.getMessage());
                }
            }
        }
    }

    private static void train(Trainer trainer, NDArray x) {
        try (GradientCollector collector = trainer.newGradientCollector()) {
            collector.backward(trainer.forward(new NDList(x)).head().square().mean());
        }
        trainer.step();
    }
}
