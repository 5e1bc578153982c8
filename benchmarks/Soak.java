import dev.trainbridge.Device;
import dev.trainbridge.Model;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.Activation;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.training.DefaultTrainingConfig;
import dev.trainbridge.training.EasyTrain;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.dataset.ArrayDataset;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.training.loss.Loss;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Locale;

/**
 * Takes 20,000 small steps, and prints memory, threads and step time after every 2,000. Linux only.
 */
public final class Soak {
    private static final int ROWS = 16;
    private static final int STEPS_PER_LINE = 2000;

    public static void main(String[] args) throws Exception {
        try (Model model = Model.newInstance("soak", args[0])) {
            model.setBlock(
                    new SequentialBlock()
                            .add(Linear.builder().setUnits(16).build())
                            .add(Activation::relu)
                            .add(Linear.builder().setUnits(1).build()));
            NDManager manager = model.getNDManager();
            ArrayDataset data =
                    new ArrayDataset.Builder()
                            .setData(manager.randomNormal(new Shape(ROWS * STEPS_PER_LINE, 64)))
                            .optLabels(manager.randomNormal(new Shape(ROWS * STEPS_PER_LINE, 1)))
                            .setSampling(ROWS, true)
                            .build();
            DefaultTrainingConfig config =
                    new DefaultTrainingConfig(Loss.l2Loss())
                            .optDevices(new Device[] {Device.of("cpu", 0), Device.of("cpu", 1)})
                            .addTrainingListeners(TrainingListener.Defaults.basic());
            try (Trainer trainer = model.newTrainer(config)) {
                System.out.println("steps resident_kib threads ms_per_step");
                for (int line = 1; line <= 10; line++) {
                    long begin = System.nanoTime();
                    EasyTrain.fit(trainer, 1, data, null);
                    double milliseconds = (System.nanoTime() - begin) / 1e6 / STEPS_PER_LINE;
                    System.out.printf(
                            Locale.ROOT,
                            "%d %s %s %.3f%n",
                            line * STEPS_PER_LINE,
                            status("VmRSS"),
                            status("Threads"),
                            milliseconds);
                }
            }
        }
    }

    private static String status(String field) throws IOException {
        return Files.readAllLines(Path.of("/proc/self/status")).stream()
                .filter(line -> line.startsWith(field))
                .findFirst()
                .orElseThrow()
                .replaceAll("\\D", "");
    }
}
