import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import dev.trainbridge.Device;
import dev.trainbridge.Model;
import dev.trainbridge.basicdataset.cv.classification.FashionMnist;
import dev.trainbridge.engine.Engine;
import dev.trainbridge.modality.cv.transform.Resize;
import dev.trainbridge.modality.cv.transform.ToTensor;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.nn.Block;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.training.DefaultTrainingConfig;
import dev.trainbridge.training.EasyTrain;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.dataset.Dataset;
import dev.trainbridge.training.evaluator.Accuracy;
import dev.trainbridge.training.listener.TrainingListener;
import dev.trainbridge.training.loss.Loss;
import java.nio.FloatBuffer;
import java.nio.file.Path;
import java.util.Map;
import java.util.stream.Stream;

/**
 * Fine-tunes a pretrained ResNet on part of Fashion-MNIST, exports it, and predicts from the
 * export. Its arguments are FOLDER and then the devices. Stop it with Ctrl-C and run it again: it
 * resumes.
 */
public final class FineTune {
    private static final int EPOCHS = 2;
    private static final int SIDE = 56;

    public static void main(String[] args) throws Exception {
        Engine.getInstance().setRandomSeed(0);
        Path folder = Path.of(args[0]);
        DefaultTrainingConfig config =
                new DefaultTrainingConfig(Loss.softmaxCrossEntropyLoss())
                        .optDevices(
                                Stream.of(args)
                                        .skip(1)
                                        .map(Device::fromName)
                                        .toArray(Device[]::new))
                        .addEvaluator(new Accuracy())
                        .addTrainingListeners(TrainingListener.Defaults.logging());
        try (Model model = Model.newInstance("clothes")) {
            Block resnet =
                    Block.fromPython(
                            "examples.pretrained:classifier",
                            Map.of("name", "resnet18.a1_in1k", "classes", 10));
            // The export then takes grey images, since this lambda goes into it too.
            model.setBlock(
                    new SequentialBlock()
                            .addSingleton(grey -> grey.sub(0.45).div(0.225).tile(1, 3))
                            .add(resnet));
            try (Trainer trainer = model.newTrainer(config)) {
                Dataset test = images(Dataset.Usage.TEST, 512);
                EasyTrain.fit(trainer, EPOCHS, images(Dataset.Usage.TRAIN, 2048), test, folder, 20);
                NDList sample = trainer.iterateDataset(test).iterator().next().getData();
                trainer.export(folder.resolve("clothes.onnx"), sample);
                NDArray served = serve(folder.resolve("clothes.onnx"), sample.head());
                NDArray gap = served.sub(trainer.evaluate(sample).head()).abs().max();
                System.out.println("The export predicts " + served.argMax(1).get(":8"));
                System.out.println("Its scores are within " + gap.getFloat() + " of the trainer's");
            }
        }
    }

    private static Dataset images(Dataset.Usage usage, int count) {
        return FashionMnist.builder()
                .optUsage(usage)
                .optLimit(count)
                .addTransform(new Resize(SIDE))
                .addTransform(new ToTensor())
                .setSampling(64, true)
                .build();
    }

    /** All that a service needs is ONNX Runtime. */
    private static NDArray serve(Path file, NDArray images) throws OrtException {
        OrtEnvironment runtime = OrtEnvironment.getEnvironment();
        FloatBuffer pixels = FloatBuffer.wrap(images.toFloatArray());
        try (OrtSession session = runtime.createSession(file.toString());
                OnnxTensor input =
                        OnnxTensor.createTensor(runtime, pixels, images.getShape().getShape());
                OrtSession.Result result = session.run(Map.of("input", input))) {
            return images.getManager().create((float[][]) result.get(0).getValue());
        }
    }
}
