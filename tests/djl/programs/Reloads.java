import ai.djl.Device;
import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.GradientCollector;
import ai.djl.training.Trainer;
import ai.djl.training.loss.Loss;
import ai.djl.translate.NoopTranslator;
import dev.trainbridge.djl.Trainbridge;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;

/**
 * Makes, trains, serves and closes a model of 2 MB so many times, or with "steps" predicts and
 * computes on loose arrays. Ten times it prints the resident KiB of the JVM and of its child.
 */
public final class Reloads {
    private static final Shape ROWS = new Shape(4, 512);

    public static void main(String[] args) throws Exception {
        int rounds = Integer.parseInt(args[1]);
        try (Model lasting = trained()) {
            for (int round = 1; round <= rounds; round++) {
                if (args[0].equals("steps")) {
                    serve(lasting);
                } else {
                    try (Model model = trained()) {
                        serve(model);
                    }
                }
                if (round % (rounds / 10) == 0) {
                    ProcessHandle jvm = ProcessHandle.current();
                    ProcessHandle child = jvm.children().findFirst().orElseThrow();
                    System.out.println(resident(jvm) + " " + resident(child));
                }
            }
        }
    }

    private static Model trained() {
        Model model = Model.newInstance("reloaded");
        Map<String, ?> sizes = Map.of("in_features", 512, "out_features", 512);
        model.setBlock(
                new SequentialBlock()
                        .add(Trainbridge.fromPython("torch.nn:Linear", sizes))
                        .add(Linear.builder().setUnits(512).build()));
        DefaultTrainingConfig config = new DefaultTrainingConfig(Loss.l2Loss());
        try (Trainer trainer = model.newTrainer(config.optDevices(new Device[] {Device.cpu()}))) {
            trainer.initialize(ROWS);
            try (GradientCollector collector = trainer.newGradientCollector()) {
                NDList input = new NDList(trainer.getManager().ones(ROWS));
                collector.backward(trainer.forward(input).head().square().mean());
            }
            trainer.step();
        }
        return model;
    }

    private static void serve(Model model) throws Exception {
        try (NDManager scope = model.getNDManager().newSubManager();
                var predictor = model.newPredictor(new NoopTranslator())) {
            NDArray output = predictor.predict(new NDList(scope.ones(ROWS).mul(2))).head();
            output.get(1).muli(2);
            output.tanh().add(1).sum().getFloat();
        }
    }

    private static String resident(ProcessHandle process) throws Exception {
        String status = Files.readString(Path.of("/proc/" + process.pid() + "/status"));
        return status.split("VmRSS:")[1].strip().split(" ")[0];
    }
}
