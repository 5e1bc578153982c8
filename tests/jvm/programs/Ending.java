import dev.trainbridge.Device;
import dev.trainbridge.Model;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.training.DefaultTrainingConfig;
import dev.trainbridge.training.EasyTrain;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.dataset.Batch;
import dev.trainbridge.training.loss.Loss;
import java.util.concurrent.CountDownLatch;
import java.util.stream.IntStream;

/** Ends in the way that its second argument names, while another thread keeps the engine busy. */
public final class Ending {
    public static void main(String[] args) throws Exception {
        Model model = Model.newInstance("busy", args[0]);
        model.setBlock(Linear.builder().setUnits(512).build());
        Device[] devices = {Device.of("cpu", 0), Device.of("cpu", 1)};
        Trainer trainer =
                model.newTrainer(new DefaultTrainingConfig(Loss.l2Loss()).optDevices(devices));
        NDList rows = new NDList(model.getNDManager().randomNormal(new Shape(512, 512)));
        Batch batch = new Batch(model.getNDManager(), rows, rows, 512, null, null, 0, 0);
        Runtime.getRuntime()
                .addShutdownHook(
                        new Thread(
                                () -> {
                                    IntStream.range(0, 10)
                                            .forEach(i -> trainer.evaluate(rows).close());
                                    System.out.println("the hook used the trainer");
                                }));

        CountDownLatch steps = new CountDownLatch(3);
        Thread busy =
                new Thread(
                        () -> {
                            while (true) {
                                EasyTrain.trainBatch(trainer, batch);
                                trainer.step();
                                steps.countDown();
                            }
                        });
        busy.setDaemon(true);
        busy.start();
        steps.await();
        System.out.println("busy, with " + nullChecksInHotCode() + " caught");
        switch (args[1]) {
            case "exit" -> System.exit(3);
            case "throw" -> throw new IllegalStateException("planted");
            case "wait" -> busy.join();
            default -> outliveMain(Thread.currentThread());
        }
    }

    /** Compiled code finds a null by way of SIGSEGV, so an engine must leave that signal alone. */
    private static int nullChecksInHotCode() {
        int caught = 0;
        int[][] arrays = new int[1 << 10][1];
        for (int i = 0; i < 50_000_000; i++) {
            arrays[0] = i == 49_999_000 ? null : arrays[1];
            try {
                arrays[i & 1][0]++;
            } catch (NullPointerException e) {
                caught++;
            }
        }
        return caught;
    }

    private static void outliveMain(Thread main) {
        new Thread(
                        () -> {
                            try {
                                main.join();
                                Thread.sleep(200);
                                System.out.println("a thread outlived main");
                            } catch (InterruptedException e) {
                                System.out.println("interrupted");
                            }
                        })
                .start();
    }
}
