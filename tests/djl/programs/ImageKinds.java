import ai.djl.Model;
import ai.djl.basicdataset.cv.classification.ImageFolder;
import ai.djl.basicmodelzoo.basic.Mlp;
import ai.djl.basicmodelzoo.cv.classification.ResNetV1;
import ai.djl.basicmodelzoo.cv.object_detection.ssd.SingleShotDetection;
import ai.djl.inference.Predictor;
import ai.djl.modality.Classifications;
import ai.djl.modality.cv.Image;
import ai.djl.modality.cv.ImageFactory;
import ai.djl.modality.cv.transform.CenterCrop;
import ai.djl.modality.cv.transform.Normalize;
import ai.djl.modality.cv.transform.OneHot;
import ai.djl.modality.cv.transform.RandomFlipLeftRight;
import ai.djl.modality.cv.transform.RandomFlipTopBottom;
import ai.djl.modality.cv.transform.Resize;
import ai.djl.modality.cv.transform.ToTensor;
import ai.djl.modality.cv.translator.ImageClassificationTranslator;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Activation;
import ai.djl.nn.Block;
import ai.djl.nn.Blocks;
import ai.djl.nn.ParallelBlock;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.convolutional.Conv2d;
import ai.djl.nn.core.Linear;
import ai.djl.nn.norm.BatchNorm;
import ai.djl.nn.pooling.Pool;
import ai.djl.nn.recurrent.LSTM;
import ai.djl.repository.zoo.Criteria;
import ai.djl.repository.zoo.ZooModel;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.evaluator.Accuracy;
import ai.djl.training.evaluator.BoundingBoxError;
import ai.djl.training.evaluator.IndexEvaluator;
import ai.djl.training.evaluator.SingleShotDetectionAccuracy;
import ai.djl.training.listener.SaveModelTrainingListener;
import ai.djl.training.loss.IndexLoss;
import ai.djl.training.loss.Loss;
import ai.djl.training.loss.SimpleCompositeLoss;
import ai.djl.training.loss.SingleShotDetectionLoss;
import ai.djl.training.loss.SoftmaxCrossEntropyLoss;
import ai.djl.training.loss.YOLOv3Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.FixedPerVarTracker;
import ai.djl.training.tracker.Tracker;
import java.awt.image.BufferedImage;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Random;
import javax.imageio.ImageIO;

/** Classifiers and detectors. */
final class ImageKinds {
    private static final int ROWS = 14;
    private static final float[] HALF = {0.5f, 0.5f, 0.5f};

    static void perceptron(Bench bench) throws Exception {
        Dataset data = pixels(bench, 1, 8).build();
        DefaultTrainingConfig config = classifying(bench, Bench.adam());
        config.addTrainingListeners(new SaveModelTrainingListener(bench.folder.toString()));
        bench.fit(new Mlp(64, 3, new int[] {16, 8}), config, data, data, new Shape(1, 64));
        try (Model loaded = Model.newInstance(bench.model.getName())) {
            loaded.setBlock(new Mlp(64, 3, new int[] {16, 8}));
            loaded.load(bench.folder);
            bench.printWeights(loaded.getBlock());
        }
    }

    static void rowByRow(Bench bench) throws Exception {
        Block block =
                new SequentialBlock()
                        .addSingleton(x -> x.reshape(-1, 8, 8))
                        .add(LSTM.builder().setStateSize(5).setNumLayers(1).build())
                        .add(BatchNorm.builder().build())
                        .add(Blocks.batchFlattenBlock())
                        .add(linear(3));
        Dataset data = pixels(bench, 1, 8).build();
        bench.fit(block, classifying(bench, Bench.sgd(0.05f)), data, data, new Shape(7, 1, 8, 8));
    }

    static void residual(Bench bench) throws Exception {
        Dataset data = pixels(bench, 3, 8).addTransform(new Normalize(HALF, HALF)).build();
        DefaultTrainingConfig config = classifying(bench, Bench.sgd(0.003f));
        bench.fit(resnet(3), config, data, data, new Shape(1, 3, 8, 8));
        bench.model.save(bench.folder, "residual");
        Criteria<Image, Classifications> criteria =
                Criteria.builder()
                        .setTypes(Image.class, Classifications.class)
                        .optModelPath(bench.folder)
                        .optModelName("residual")
                        .optBlock(resnet(3))
                        .optTranslator(
                                ImageClassificationTranslator.builder()
                                        .addTransform(new ToTensor())
                                        .optSynset(List.of("a", "b", "c"))
                                        .optApplySoftmax(true)
                                        .build())
                        .build();
        try (ZooModel<Image, Classifications> loaded = criteria.loadModel();
                Predictor<Image, Classifications> predictor = loaded.newPredictor()) {
            Image image = ImageFactory.getInstance().fromImage(symmetric(8, 1));
            bench.print("prediction", predictor.predict(image).getProbabilities());
        }
    }

    static void scheduled(Bench bench) throws Exception {
        Tracker halving =
                Tracker.multiFactor()
                        .setSteps(new int[] {1, 5})
                        .setBaseValue(0.005f)
                        .optFactor(0.5f)
                        .build();
        Tracker rate =
                Tracker.warmUp()
                        .optWarmUpBeginValue(1e-3f)
                        .optWarmUpSteps(2)
                        .setMainTracker(halving)
                        .build();
        Optimizer sgd =
                Optimizer.sgd()
                        .setLearningRateTracker(rate)
                        .optWeightDecays(0.01f)
                        .optClipGrad(5f) // As in the example. PyTorch clips only from above.
                        .build();
        Dataset data = pixels(bench, 3, 8).build();
        bench.fit(resnet(3), classifying(bench, sgd), data, data, new Shape(1, 3, 8, 8));
    }

    static void severalHeads(Bench bench) throws Exception {
        Block block =
                new SequentialBlock()
                        .add(resnet(6))
                        .add(
                                all ->
                                        new NDList(
                                                all.head().reshape(-1, 2, 3).split(2, 1).stream()
                                                        .map(head -> head.squeeze(1))
                                                        .toList()));
        NDArray first = Fixture.classes(bench.manager, ROWS, 3);
        Dataset data = pixels(bench, 3, 8).optLabels(first, first.add(1).mod(3)).build();
        SimpleCompositeLoss loss = new SimpleCompositeLoss();
        DefaultTrainingConfig config = bench.config(loss, Bench.sgd(0.002f));
        for (int i = 0; i < 2; i++) {
            loss.addLoss(new IndexLoss(new SoftmaxCrossEntropyLoss("loss" + i), i));
            config.addEvaluator(new IndexEvaluator(new Accuracy("accuracy" + i), i));
        }
        bench.fit(
                block,
                config.addEvaluators(loss.getComponents()),
                data,
                data,
                new Shape(1, 3, 8, 8));
    }

    /** A saved base learns at a tenth of the rate of a new head, from files with augmentations. */
    static void transfer(Bench bench) throws Exception {
        bench.model.setBlock(base());
        try (Trainer trainer = bench.model.newTrainer(classifying(bench, Bench.adam()))) {
            trainer.initialize(new Shape(1, 3, 8, 8));
        }
        bench.model.save(bench.folder, "base");
        Block base = base();
        bench.model.setBlock(base);
        bench.model.load(bench.folder, "base");
        FixedPerVarTracker.Builder rates = FixedPerVarTracker.builder().setDefaultValue(0.02f);
        base.getParameters().values().forEach(parameter -> rates.put(parameter.getId(), 0.002f));

        for (int i = 0; i < ROWS; i++) {
            Path folder = Files.createDirectories(bench.folder.resolve("images/class" + i % 2));
            // Each class's images are alike, so the order in which the files are listed is no
            // matter.
            ImageIO.write(symmetric(12, i % 2), "png", folder.resolve(i + ".png").toFile());
        }
        ImageFolder data =
                ImageFolder.builder()
                        .setRepositoryPath(bench.folder.resolve("images"))
                        .addTransform(new RandomFlipLeftRight())
                        .addTransform(new RandomFlipTopBottom())
                        .addTransform(new CenterCrop(8, 8))
                        .addTransform(new Resize(8, 8))
                        .addTransform(new ToTensor())
                        .addTransform(new Normalize(HALF, HALF))
                        .addTargetTransform(new OneHot(2))
                        .setSampling(7, true)
                        .build();
        Optimizer adam =
                Optimizer.adam().optLearningRateTracker(rates.build()).optEpsilon(0.01f).build();
        Loss loss = Loss.softmaxCrossEntropyLoss("loss", 1, -1, false, true);
        Block block = new SequentialBlock().add(base).add(linear(2));
        bench.fit(
                block,
                bench.config(loss, adam).addEvaluator(new Accuracy()),
                data,
                data,
                new Shape(1, 3, 8, 8));
    }

    static void singleShot(Bench bench) throws Exception {
        Block block =
                SingleShotDetection.builder()
                        .setBaseNetwork(SingleShotDetection.getDownSamplingBlock(4))
                        .optFeatures(
                                new ArrayList<>(
                                        List.of(SingleShotDetection.getDownSamplingBlock(4))))
                        .optGlobalPool(true)
                        .setNumClasses(1)
                        .setRatios(Collections.nCopies(2, List.of(1f, 2f)))
                        .setSizes(List.of(List.of(0.2f, 0.3f), List.of(0.5f, 0.7f)))
                        .build();
        DefaultTrainingConfig config =
                bench.config(new SingleShotDetectionLoss(), Bench.sgd(0.02f))
                        .addEvaluator(new SingleShotDetectionAccuracy("classes"))
                        .addEvaluator(new BoundingBoxError("boxes"));
        Dataset data = pixels(bench, 3, 16).optLabels(boxes(bench)).build();
        bench.fit(block, config, data, data, new Shape(7, 3, 16, 16));
    }

    static void yolo(Bench bench) throws Exception {
        ParallelBlock scales =
                new ParallelBlock(heads -> new NDList(heads.stream().map(NDList::head).toList()));
        for (int stride : new int[] {8, 4, 2}) {
            scales.add(convolution(18, stride));
        }
        Block block =
                new SequentialBlock()
                        .add(convolution(4, 1))
                        .add(Activation.leakyReluBlock(0.1f))
                        .add(scales);
        Loss loss =
                YOLOv3Loss.builder()
                        .setNumClasses(1)
                        .setInputShape(new Shape(416, 416))
                        .setAnchorsArray(YOLOv3Loss.getPresetAnchors())
                        .build();
        Dataset data = pixels(bench, 3, 16).optLabels(boxes(bench)).build();
        bench.fit(block, bench.config(loss, Bench.sgd(1e-4f)), data, data, new Shape(7, 3, 16, 16));
    }

    /** Returns images as data sets hold them, with the channels last and values up to 255. */
    static ArrayDataset.Builder pixels(Bench bench, int channels, int side) {
        NDArray images =
                Fixture.normal(bench.manager, new Shape(ROWS, side, side, channels), 1, 50)
                        .add(128)
                        .clip(0, 255);
        return new ArrayDataset.Builder()
                .setData(images)
                .optLabels(Fixture.classes(bench.manager, ROWS, 3))
                .addTransform(new ToTensor())
                .setSampling(7, true);
    }

    static DefaultTrainingConfig classifying(Bench bench, Optimizer optimizer) {
        return bench.config(Loss.softmaxCrossEntropyLoss(), optimizer).addEvaluator(new Accuracy());
    }

    static Block linear(int units) {
        return Linear.builder().setUnits(units).build();
    }

    private static NDArray boxes(Bench bench) {
        Random random = new Random(2);
        float[][] boxes = new float[ROWS][];
        for (int i = 0; i < ROWS; i++) {
            float x = random.nextFloat(0.1f, 0.4f);
            float y = random.nextFloat(0.1f, 0.4f);
            boxes[i] =
                    new float[] {
                        0, x, y, x + random.nextFloat(0.2f, 0.5f), y + random.nextFloat(0.2f, 0.5f)
                    };
        }
        return bench.manager.create(boxes).toType(DataType.FLOAT32, false).reshape(ROWS, 1, 5);
    }

    private static Block resnet(int outputs) {
        return ResNetV1.builder()
                .setImageShape(new Shape(3, 8, 8))
                .setNumLayers(8)
                .setOutSize(outputs)
                .build();
    }

    private static Block base() {
        return new SequentialBlock()
                .add(convolution(4, 1))
                .add(Activation::tanh)
                .add(Pool.globalAvgPool2dBlock());
    }

    static Block convolution(int filters, int stride) {
        return Conv2d.builder()
                .setFilters(filters)
                .setKernelShape(new Shape(3, 3))
                .optPadding(new Shape(1, 1))
                .optStride(new Shape(stride, stride))
                .build();
    }

    /** Returns an image that no flip changes. */
    private static BufferedImage symmetric(int side, int seed) {
        BufferedImage image = new BufferedImage(side, side, BufferedImage.TYPE_INT_RGB);
        for (int x = 0; x < side; x++) {
            for (int y = 0; y < side; y++) {
                int place = Math.min(x, side - 1 - x) * side + Math.min(y, side - 1 - y);
                image.setRGB(x, y, new Random(7919L * (place + 100 * seed)).nextInt());
            }
        }
        return image;
    }
}
