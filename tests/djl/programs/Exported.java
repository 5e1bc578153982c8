import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Activation;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.norm.BatchNorm;
import ai.djl.training.EasyTrain;
import ai.djl.training.Trainer;
import ai.djl.training.loss.Loss;
import dev.trainbridge.djl.Trainbridge;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;

/** Trains DJL's blocks, exports them into a folder, and prints what they make of five images. */
public final class Exported {
    public static void main(String[] args) throws Exception {
        Bench.runAll(Map.of("exported", bench -> export(bench, Path.of(args[1]))), args);
    }

    private static void export(Bench bench, Path folder) throws Exception {
        bench.model.setBlock(
                new SequentialBlock()
                        .add(ImageKinds.convolution(2, 1))
                        .add(BatchNorm.builder().build())
                        .add(Activation::relu)
                        .addSingleton(x -> x.reshape(x.size(0), -1))
                        .add(ImageKinds.linear(3))
                        .add(Trainbridge.fromPython("stateful_models:annealed", Map.of())));
        try (Trainer trainer =
                bench.model.newTrainer(
                        bench.config(Loss.softmaxCrossEntropyLoss(), Bench.adam()))) {
            EasyTrain.fit(trainer, 1, ImageKinds.pixels(bench, 1, 4).build(), null);
            NDArray x = bench.manager.arange(80f).sin().reshape(new Shape(5, 1, 4, 4));
            Trainbridge.export(trainer, folder.resolve("model.onnx"), new NDList(x.get(":1")));
            bench.print("outputs", List.of(trainer.evaluate(new NDList(x)).head().toArray()));
        }
    }
}
