import dev.trainbridge.Device;
import dev.trainbridge.Model;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.nn.Activation;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.nn.core.Linear;
import dev.trainbridge.training.DefaultTrainingConfig;
import dev.trainbridge.training.EasyTrain;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.dataset.ArrayDataset;
import dev.trainbridge.training.loss.Loss;

/** Learns exclusive-or on two devices. */
public final class Quickstart {
    public static void main(String[] args) throws Exception {
        try (Model model = Model.newInstance("xor", "PyTorch")) {
            model.setBlock(
                    new SequentialBlock()
                            .add(Linear.builder().setUnits(256).build())
                            .add(Activation::relu)
                            .add(Linear.builder().setUnits(2).build()));
            var x = model.getNDManager().create(new float[][] {{0, 0}, {0, 1}, {1, 0}, {1, 1}});
            var y = model.getNDManager().create(new int[] {0, 1, 1, 0});
            var data = new ArrayDataset.Builder().setData(x).optLabels(y).setSampling(4, true);
            var config = new DefaultTrainingConfig(Loss.softmaxCrossEntropyLoss());
            config.optDevices(new Device[] {Device.of("cpu", 0), Device.of("cpu", 1)});
            try (Trainer trainer = model.newTrainer(config)) {
                EasyTrain.fit(trainer, 300, data.build(), null);
                System.out.println(trainer.evaluate(new NDList(x)).head().argMax(1));
            }
        }
    }
}
