import ai.djl.Model;
import ai.djl.basicmodelzoo.cv.object_detection.ssd.SingleShotDetection;
import ai.djl.basicmodelzoo.tabular.TabNet;
import ai.djl.engine.Engine;
import ai.djl.modality.cv.Image;
import ai.djl.modality.cv.MultiBoxDetection;
import ai.djl.modality.cv.MultiBoxPrior;
import ai.djl.modality.cv.MultiBoxTarget;
import ai.djl.modality.cv.transform.CenterCrop;
import ai.djl.modality.cv.transform.CenterFit;
import ai.djl.modality.cv.transform.Crop;
import ai.djl.modality.cv.transform.Normalize;
import ai.djl.modality.cv.transform.OneHot;
import ai.djl.modality.cv.transform.Pad;
import ai.djl.modality.cv.transform.RandomBrightness;
import ai.djl.modality.cv.transform.RandomColorJitter;
import ai.djl.modality.cv.transform.RandomFlipLeftRight;
import ai.djl.modality.cv.transform.RandomFlipTopBottom;
import ai.djl.modality.cv.transform.RandomHue;
import ai.djl.modality.cv.transform.RandomResizedCrop;
import ai.djl.modality.cv.transform.Resize;
import ai.djl.modality.cv.transform.ResizeShort;
import ai.djl.modality.cv.transform.ToTensor;
import ai.djl.modality.cv.util.NDImageUtils;
import ai.djl.modality.nlp.DefaultVocabulary;
import ai.djl.modality.nlp.Vocabulary;
import ai.djl.modality.nlp.embedding.TrainableWordEmbedding;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDArrays;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.index.NDIndex;
import ai.djl.ndarray.internal.NDArrayEx;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Activation;
import ai.djl.nn.Block;
import ai.djl.nn.Blocks;
import ai.djl.nn.LambdaBlock;
import ai.djl.nn.ParallelBlock;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.convolutional.Conv1d;
import ai.djl.nn.convolutional.Conv1dTranspose;
import ai.djl.nn.convolutional.Conv2d;
import ai.djl.nn.convolutional.Conv2dTranspose;
import ai.djl.nn.convolutional.Conv3d;
import ai.djl.nn.core.ConstantEmbedding;
import ai.djl.nn.core.Linear;
import ai.djl.nn.core.LinearCollection;
import ai.djl.nn.core.Multiplication;
import ai.djl.nn.core.SparseMax;
import ai.djl.nn.norm.BatchNorm;
import ai.djl.nn.norm.Dropout;
import ai.djl.nn.norm.GhostBatchNorm;
import ai.djl.nn.norm.LayerNorm;
import ai.djl.nn.pooling.Pool;
import ai.djl.nn.recurrent.GRU;
import ai.djl.nn.recurrent.LSTM;
import ai.djl.nn.recurrent.RNN;
import ai.djl.nn.transformer.BertBlock;
import ai.djl.nn.transformer.BertPretrainingBlock;
import ai.djl.nn.transformer.BertPretrainingLoss;
import ai.djl.nn.transformer.IdEmbedding;
import ai.djl.nn.transformer.PointwiseFeedForwardBlock;
import ai.djl.nn.transformer.ScaledDotProductAttentionBlock;
import ai.djl.nn.transformer.TransformerEncoderBlock;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.GradientCollector;
import ai.djl.training.Trainer;
import ai.djl.training.evaluator.Accuracy;
import ai.djl.training.evaluator.BinaryAccuracy;
import ai.djl.training.evaluator.BoundingBoxError;
import ai.djl.training.evaluator.Coverage;
import ai.djl.training.evaluator.IndexEvaluator;
import ai.djl.training.evaluator.SingleShotDetectionAccuracy;
import ai.djl.training.evaluator.TopKAccuracy;
import ai.djl.training.initializer.Initializer;
import ai.djl.training.loss.IndexLoss;
import ai.djl.training.loss.Loss;
import ai.djl.training.loss.SimpleCompositeLoss;
import ai.djl.training.loss.SingleShotDetectionLoss;
import ai.djl.training.loss.TabNetClassificationLoss;
import ai.djl.training.loss.TabNetRegressionLoss;
import ai.djl.training.loss.YOLOv3Loss;
import ai.djl.training.optimizer.Adam;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import ai.djl.translate.Batchifier;
import ai.djl.translate.PaddingStackBatchifier;
import ai.djl.translate.Pipeline;
import ai.djl.translate.Transform;
import java.util.Collections;
import java.util.List;
import java.util.function.Supplier;

/**
 * DJL's blocks, losses, evaluators, transforms and array operations. The arguments are the number
 * of devices and a pattern for the names. DJL's MXNet engine cannot run those that begin with
 * "pt-".
 */
public final class Parts {
    private static Bench b;

    public static void main(String[] args) {
        b = new Bench(Integer.parseInt(args[0]), name -> name.matches(args[1]));
        activations();
        layers();
        windows();
        sequences();
        losses();
        detection();
        evaluators();
        transforms();
        arrays();
        differences();
    }

    private static Shape s(long... sizes) {
        return new Shape(sizes);
    }

    private static Supplier<NDList> normal(long... sizes) {
        return () -> new NDList(b.normal(sizes));
    }

    private static Supplier<NDList> below(int bound, long... sizes) {
        return () -> new NDList(b.below(bound, sizes));
    }

    private static Block linear(long units) {
        return Linear.builder().setUnits(units).build();
    }

    private static void activations() {
        List<Block> all =
                List.of(
                        Activation.reluBlock(),
                        Activation.relu6Block(),
                        Activation.sigmoidBlock(),
                        Activation.tanhBlock(),
                        Activation.softPlusBlock(),
                        Activation.softSignBlock(),
                        Activation.leakyReluBlock(0.1f),
                        Activation.eluBlock(0.7f),
                        Activation.geluBlock(),
                        Activation.swishBlock(2),
                        Activation.mishBlock());
        for (Block each : all) {
            b.block(
                    ((LambdaBlock) each).getName(),
                    new SequentialBlock().addSingleton(x -> x.mul(4)).add(each),
                    4,
                    4);
        }
        b.block("pt-selu", Activation.seluBlock(), 4, 4); // MXNet's gradient of it is wrong.
        b.block("prelu", Activation.preluBlock(), 4, 3);
    }

    private static void layers() {
        b.block("linear", linear(3), 4, 2, 5);
        b.block(
                "flatten",
                new SequentialBlock()
                        .add(Blocks.batchFlattenBlock())
                        .add(Linear.builder().setUnits(2).optBias(false).build()),
                4,
                2,
                3);
        b.block("pt-linear-collection", LinearCollection.builder().setUnits(2).build(), 3, 2, 2);
        b.block("multiplication", Multiplication.builder().setUnits(2).build(), 4, 3);
        b.block("sparse-max", new SparseMax(), 4, 6);
        b.block("batch-norm", BatchNorm.builder().optMomentum(0.7f).build(), 4, 3, 2, 2);
        b.block("batch-norm-axis", BatchNorm.builder().optAxis(2).optScale(false).build(), 4, 2, 3);
        b.block("ghost-batch-norm", GhostBatchNorm.builder().build(), 6, 3);
        b.block("layer-norm", LayerNorm.builder().build(), 4, 2, 3);
        b.block("layer-norm-axis", LayerNorm.builder().axis(2).build(), 4, 2, 3);
        b.block("dropout", Dropout.builder().optRate(0).build(), 4, 3);
        b.block(
                "id-embedding",
                new IdEmbedding.Builder().setDictionarySize(7).setEmbeddingSize(3).build(),
                () -> new NDList(b.ids(7, 4, 2)));
        Vocabulary words = new DefaultVocabulary(List.of("a", "b", "c", "d"));
        b.block(
                "embedding",
                new TrainableWordEmbedding(words, 3),
                () -> new NDList(b.ids(4, 4, 2)));
        b.block(
                "constant-embedding",
                new SequentialBlock()
                        .add(new ConstantEmbedding(b.manager.arange(3f)))
                        .add(linear(2)),
                () -> new NDList(b.ids(4, 4, 2)));
        Block tabNet =
                TabNet.builder()
                        .setInputDim(5)
                        .setOutDim(2)
                        .optNumD(3)
                        .optNumA(3)
                        .optNumSteps(2)
                        .build();
        b.train("tab-net", tabNet, normal(12, 5), normal(12, 2), new TabNetRegressionLoss());
    }

    private static void windows() {
        b.block(
                "conv1d",
                Conv1d.builder().setKernelShape(s(3)).setFilters(2).optDilation(s(2)).build(),
                3,
                2,
                7);
        b.block(
                "conv2d",
                Conv2d.builder()
                        .setKernelShape(s(3, 2))
                        .setFilters(4)
                        .optGroups(2)
                        .optStride(s(2, 1))
                        .optPadding(s(1, 0))
                        .build(),
                3,
                2,
                5,
                4);
        b.block(
                "conv3d",
                Conv3d.builder()
                        .setKernelShape(s(2, 3, 1))
                        .setFilters(2)
                        .optStride(s(1, 2, 1))
                        .optPadding(s(0, 1, 0))
                        .build(),
                3,
                2,
                3,
                4,
                2);
        b.block(
                "conv1d-transpose",
                Conv1dTranspose.builder()
                        .setKernelShape(s(3))
                        .setFilters(2)
                        .optStride(s(2))
                        .optOutPadding(s(1))
                        .build(),
                3,
                2,
                4);
        b.block(
                "conv2d-transpose",
                Conv2dTranspose.builder()
                        .setKernelShape(s(3, 2))
                        .setFilters(4)
                        .optGroups(2)
                        .optStride(s(2, 3))
                        .optPadding(s(1, 0))
                        .optOutPadding(s(0, 2))
                        .optDilation(s(1, 2))
                        .build(),
                3,
                4,
                3,
                2);
        for (int axes = 1; axes <= 3; axes++) {
            Shape kernel = s(3, 2, 3).slice(0, axes);
            Shape stride = s(2, 2, 1).slice(0, axes);
            Shape padding = s(1, 0, 1).slice(0, axes);
            long[] input = s(3, 2, 6, 5, 3).slice(0, axes + 2).getShape();
            for (boolean ceil : new boolean[] {false, true}) {
                String name = "-pool" + axes + "d" + (ceil ? "-ceil" : "");
                b.block(
                        "all" + name,
                        new LambdaBlock(
                                x -> {
                                    NDArrayEx pools = x.head().getNDArrayInternal();
                                    return new NDList(
                                            pools.maxPool(kernel, stride, padding, ceil),
                                            pools.avgPool(kernel, stride, padding, ceil, true),
                                            pools.avgPool(kernel, stride, padding, ceil, false),
                                            pools.lpPool(2, kernel, stride, padding, ceil),
                                            pools.globalMaxPool(),
                                            pools.globalAvgPool(),
                                            pools.globalLpPool(1));
                                }),
                        input);
            }
        }
    }

    private static void sequences() {
        b.block(
                "rnn-tanh",
                RNN.builder()
                        .setStateSize(3)
                        .setNumLayers(1)
                        .setActivation(RNN.Activation.TANH)
                        .optBidirectional(true)
                        .optReturnState(true)
                        .build(),
                4,
                3,
                2);
        b.block(
                "rnn-relu",
                RNN.builder()
                        .setStateSize(3)
                        .setNumLayers(1)
                        .setActivation(RNN.Activation.RELU)
                        .optBatchFirst(false)
                        .build(),
                4,
                3,
                2);
        b.block(
                "gru",
                GRU.builder().setStateSize(3).setNumLayers(1).optReturnState(true).build(),
                4,
                3,
                2);
        b.block(
                "lstm",
                LSTM.builder()
                        .setStateSize(3)
                        .setNumLayers(1)
                        .optBidirectional(true)
                        .optReturnState(true)
                        .build(),
                4,
                3,
                2);
        b.block(
                "lstm-layers",
                LSTM.builder().setStateSize(2).setNumLayers(2).optReturnState(true).build(),
                3,
                2,
                2);
        b.block(
                "pt-gru-layers",
                GRU.builder().setStateSize(2).setNumLayers(2).optHasBiases(false).build(),
                3,
                2,
                2);
        b.block(
                "attention",
                ScaledDotProductAttentionBlock.builder()
                        .setEmbeddingSize(4)
                        .setHeadCount(2)
                        .optAttentionProbsDropoutProb(0)
                        .build(),
                () ->
                        new NDList(
                                b.normal(3, 5, 4),
                                b.ids(2, 3, 5, 5)
                                        .maximum(b.manager.eye(5).toType(DataType.INT32, false))));
        b.block(
                "feed-forward",
                new PointwiseFeedForwardBlock(List.of(5), 3, Activation::gelu),
                3,
                2,
                4);
        b.block("encoder", new TransformerEncoderBlock(4, 2, 6, 0, Activation::relu), 3, 5, 4);
    }

    private static void losses() {
        b.loss("l1", Loss.l1Loss(), normal(4, 3), normal(4, 3));
        b.loss("l2", Loss.l2Loss("l2", 3), normal(4, 3), normal(12));
        b.loss("quantile", Loss.quantileL1Loss(0.3f), normal(4, 3), normal(4, 3));
        b.loss("hinge", Loss.hingeLoss("hinge", 2, 0.5f), normal(4, 3), normal(4, 3));
        b.loss("sigmoid", Loss.sigmoidBinaryCrossEntropyLoss(), normal(4, 3), below(2, 4, 3));
        b.loss(
                "from-sigmoid",
                Loss.sigmoidBinaryCrossEntropyLoss("bce", -2, true),
                () -> new NDList(b.uniform(4, 3)),
                below(2, 4, 3));
        b.loss("softmax", Loss.softmaxCrossEntropyLoss(), normal(4, 3), below(3, 4));
        b.loss(
                "softmax-axis",
                Loss.softmaxCrossEntropyLoss("ce", 2, 1, true, true),
                normal(4, 3, 2),
                below(3, 4, 2));
        b.loss(
                "softmax-dense",
                Loss.softmaxCrossEntropyLoss("ce", 1, -1, false, true),
                normal(4, 3),
                () -> new NDList(b.uniform(4, 3)));
        b.loss(
                "masked-softmax",
                Loss.maskedSoftmaxCrossEntropyLoss(),
                normal(4, 3, 5),
                () -> new NDList(b.below(5, 4, 3), b.below(3, 4).add(1)));
        Supplier<NDList> two = () -> new NDList(b.normal(4, 3), b.normal(4, 3));
        b.loss(
                "composite",
                new SimpleCompositeLoss()
                        .addLoss(new IndexLoss(Loss.l1Loss(), 0))
                        .addLoss(new IndexLoss(Loss.l2Loss(), 1)),
                two,
                two);
        b.loss("tab-net-classes", new TabNetClassificationLoss(), two, below(3, 4));
        // They add in place, which DJL's MXNet engine cannot differentiate.
        b.function(
                "pt-decays",
                w ->
                        Loss.l1WeightedDecay(new NDList(w))
                                .evaluate(null, null)
                                .add(Loss.l2WeightedDecay(new NDList(w)).evaluate(null, null))
                                .add(
                                        Loss.elasticNetWeightedDecay("decay", 2, 3, new NDList(w))
                                                .evaluate(null, null)),
                4,
                3);
        // Its encoders always drop out, so one is tested by itself.
        BertBlock.Builder bert =
                BertBlock.builder()
                        .setTokenDictionarySize(9)
                        .optEmbeddingSize(4)
                        .optHiddenSize(6)
                        .optAttentionHeadCount(2)
                        .optTransformerBlockCount(0)
                        .optMaxSequenceLength(5)
                        .optHiddenDropoutProbability(0);
        b.train(
                "bert",
                new BertPretrainingBlock(bert),
                () ->
                        new NDList(
                                b.ids(9, 4, 5),
                                b.ids(2, 4, 5),
                                b.ids(8, 4, 5).minimum(1),
                                b.ids(5, 4, 2)),
                () -> new NDList(b.ids(2, 4), b.ids(9, 4, 2), b.ids(3, 4, 2).minimum(1)),
                new BertPretrainingLoss());
        Loss yolo =
                YOLOv3Loss.builder()
                        .setNumClasses(1)
                        .setInputShape(s(416, 416))
                        .setAnchorsArray(YOLOv3Loss.getPresetAnchors())
                        .optIgnoreThreshold(0.05f)
                        .build();
        b.loss(
                "pt-yolo",
                yolo,
                () ->
                        new NDList(
                                b.normal(2, 18, 1, 1),
                                b.normal(2, 18, 2, 2),
                                b.normal(2, 18, 3, 3)),
                () -> new NDList(b.below(1, 2, 1, 1).concat(b.uniform(2, 1, 4).div(2), 2)));
    }

    private static NDArray anchors() {
        return MultiBoxPrior.builder()
                .setSizes(List.of(0.3f, 0.6f))
                .setRatios(List.of(1f, 2f, 0.5f))
                .build()
                .generateAnchorBoxes(b.normal(1, 1, 3, 4));
    }

    /** Three images of up to three objects. The first has two, and the last has none. */
    private static NDList objects() {
        NDArray corners = b.uniform(3, 3, 2).div(2);
        NDArray labels =
                NDArrays.concat(
                        new NDList(
                                b.below(2, 3, 3, 1),
                                corners,
                                corners.add(b.uniform(3, 3, 2).mul(0.3).add(0.2))),
                        2);
        labels.set(new NDIndex(0, 2), -1);
        labels.set(new NDIndex(2), -1);
        return new NDList(labels);
    }

    private static void detection() {
        b.value("prior", Parts::anchors);
        b.value(
                "prior-steps",
                () ->
                        MultiBoxPrior.builder()
                                .setSizes(List.of(0.9f))
                                .setRatios(List.of(2f, 1f))
                                .optSteps(List.of(0.2f, 0.3f))
                                .optOffsets(List.of(0.1f, 0.7f))
                                .optClip(true)
                                .build()
                                .generateAnchorBoxes(b.normal(1, 1, 2, 3)));
        for (float ratio : new float[] {-1, 2}) {
            MultiBoxTarget target =
                    MultiBoxTarget.builder()
                            .optNegativeMinigRatio(ratio)
                            .optIouThreshold(0.4f)
                            .build();
            b.value(
                    "target" + ratio,
                    () ->
                            NDArrays.concat(
                                    target.target(
                                            new NDList(
                                                    anchors(),
                                                    objects().head(),
                                                    b.normal(3, 3, 48))),
                                    1));
        }
        for (boolean force : new boolean[] {false, true}) {
            MultiBoxDetection detection =
                    MultiBoxDetection.builder()
                            .optThreshold(0.4f)
                            .optNmsThreshold(0.3f)
                            .optForceSuppress(force)
                            .build();
            b.value(
                    "detection-" + force,
                    () ->
                            detection
                                    .detection(
                                            new NDList(
                                                    b.normal(2, 3, 48).softmax(1),
                                                    b.normal(2, 192),
                                                    anchors()))
                                    .head());
        }
        Supplier<NDList> found = () -> new NDList(anchors(), b.normal(2, 48, 3), b.normal(2, 192));
        Supplier<NDList> labels = () -> new NDList(objects().head().get(":2"));
        Block ssd =
                SingleShotDetection.builder()
                        .setNumClasses(2)
                        .setNumFeatures(0)
                        .optGlobalPool(true)
                        .setRatios(Collections.nCopies(2, List.of(1f, 2f)))
                        .setSizes(Collections.nCopies(2, List.of(0.4f)))
                        .setBaseNetwork(
                                Conv2d.builder().setKernelShape(s(2, 2)).setFilters(2).build())
                        .build();
        b.train("ssd", ssd, normal(2, 3, 4, 4), labels, new SingleShotDetectionLoss());
        b.evaluator("ssd-accuracy", new SingleShotDetectionAccuracy("accuracy"), found, labels);
        b.evaluator("box-error", new BoundingBoxError("error"), found, labels);
    }

    private static void evaluators() {
        b.evaluator("accuracy", new Accuracy(), normal(20, 3), below(3, 20));
        b.evaluator(
                "accuracy-dense",
                new IndexEvaluator(new Accuracy(), 0),
                normal(20, 3),
                normal(20, 3));
        b.evaluator("binary-accuracy", new BinaryAccuracy(), normal(20, 1), below(2, 20, 1));
        b.evaluator("top-k", new TopKAccuracy(2), normal(20, 5), below(5, 20));
        b.evaluator("coverage", new Coverage(), normal(20, 2), normal(20, 2));
    }

    private static void transform(String name, Transform transform, long... shape) {
        b.value(name, () -> transform.transform(b.uniform(shape)));
    }

    private static void transforms() {
        Pipeline usual =
                new Pipeline(
                        new CenterCrop(),
                        new ToTensor(),
                        new Normalize(
                                new float[] {0.4f, 0.5f, 0.6f}, new float[] {0.2f, 0.3f, 0.4f}));
        b.value(
                "pipeline",
                () ->
                        usual.transform(
                                        new NDList(
                                                b.below(256, 4, 7, 3)
                                                        .toType(DataType.UINT8, false)))
                                .head());
        b.function(
                "pt-pipeline-gradient",
                x ->
                        NDImageUtils.normalize(
                                NDImageUtils.toTensor(NDImageUtils.resize(x, 3, 2)), 0.5f, 0.1f),
                2,
                2,
                2,
                3);
        transform("crop", new Crop(1, 2, 3, 2), 2, 5, 6, 3);
        transform("resize", new Resize(7, 3), 5, 4, 3);
        transform("resize-nearest", new Resize(7, 3, Image.Interpolation.NEAREST), 2, 5, 4, 3);
        transform("resize-short", new ResizeShort(3), 6, 8, 3);
        transform("resized-crop", new RandomResizedCrop(3, 3, 1, 1, 0.5, 2), 6, 6, 3);
        // DJL's MXNet engine has these two the wrong way round.
        boolean swapped = Engine.getDefaultEngineName().equals("MXNet");
        Image.Interpolation area = swapped ? Image.Interpolation.BICUBIC : Image.Interpolation.AREA;
        Image.Interpolation cubic =
                swapped ? Image.Interpolation.AREA : Image.Interpolation.BICUBIC;
        transform("resize-area", new Resize(3, 3, area), 7, 4, 1);
        transform("resize-cubic", new Resize(5, 3, cubic), 7, 4, 1);
        transform("pt-pad", new Pad(2), 2, 4, 1);
        transform("pt-center-fit", new CenterFit(3, 5), 2, 6, 3);
        transform("rotate", x -> NDImageUtils.rotate90(x, 3), 4, 2, 3);
        // Each ends with what no draw can change.
        transform(
                "flip-across", x -> symmetric(new RandomFlipLeftRight().transform(x), 1), 4, 5, 3);
        transform("flip-down", x -> symmetric(new RandomFlipTopBottom().transform(x), 0), 4, 5, 3);
        transform("brightness", x -> scaled(new RandomBrightness(0.5f).transform(x)), 4, 5, 3);
        transform("hue", x -> new RandomHue(0.5f).transform(x).max(new int[] {2}), 4, 5, 3);
        transform(
                "jitter", x -> scaled(new RandomColorJitter(0.5f, 0, 0, 0).transform(x)), 4, 5, 3);
        b.value("one-hot", () -> new OneHot(4).transform(b.ids(4, 2, 3)));
        Batchifier padding =
                PaddingStackBatchifier.builder()
                        .addPad(0, 0, manager -> manager.ones(s(1, 2)))
                        .build();
        b.value(
                "padding",
                () ->
                        padding.batchify(
                                        new NDList[] {
                                            new NDList(b.normal(1, 2)), new NDList(b.normal(3, 2))
                                        })
                                .head());
    }

    private static NDArray symmetric(NDArray x, int axis) {
        return x.add(x.flip(axis));
    }

    private static NDArray scaled(NDArray x) {
        return x.div(x.max());
    }

    /** More of what DJL's two engines each do in their own way. */
    private static void differences() {
        b.block("frozen-batch-norm", frozen(), () -> new NDList(b.ids(9, 4, 3)));
        Block norm = BatchNorm.builder().optMomentum(0.7f).build();
        b.block(
                "batch-norm-three-times",
                new SequentialBlock().addAll(norm, linear(3), norm, Activation.reluBlock(), norm),
                6,
                3);
        b.block(
                "batch-norm-off-the-path",
                new ParallelBlock(
                        both -> both.get(0), List.of(linear(2), BatchNorm.builder().build())),
                4,
                3);
        b.block("gru-layers", GRU.builder().setStateSize(2).setNumLayers(3).build(), 3, 2, 3);
        b.block(
                "lstm-layers-both-ways-on-mxnet",
                LSTM.builder().setStateSize(2).setNumLayers(2).optBidirectional(true).build(),
                3,
                2,
                3);
        b.function(
                "pool-past-the-end",
                x ->
                        Pool.avgPool1d(x, s(2), s(2), s(1), true, true)
                                .add(Activation.relu(Pool.maxPool1d(x, s(2), s(2), s(1), true))),
                3,
                2,
                5);
        b.value(
                "where-beside-a-vector",
                () ->
                        NDArrays.where(
                                b.manager.create(new boolean[] {true, false}),
                                b.normal(2),
                                b.normal(2, 2)));
        transform(
                "resize-nearest-borders", new Resize(82, 34, Image.Interpolation.NEAREST), 6, 2, 1);
        b.value(
                "pt-resize-bytes-on-pytorch",
                () ->
                        NDImageUtils.resize(
                                b.below(256, 9, 11, 3).toType(DataType.UINT8, false), 4, 5));
        b.function(
                "pt-interpolation",
                x -> x.getNDArrayInternal().interpolation(new long[] {2, 7}, 1, false),
                3,
                1,
                5,
                3);
        b.value("clipped-and-decayed", () -> descended(Optimizer.adam().optEpsilon(0.1f)));
        b.value(
                "edits-of-selections",
                () -> {
                    NDArray x = b.normal(2, 3);
                    x.get(0).addi(1);
                    x.reshape(6).muli(2);
                    x.transpose().split(3).head().addi(3);
                    x.stopGradient().addi(4);
                    return x;
                });
    }

    /** With a trainer, and then without. Gradients are positive, since PyTorch clips no others. */
    private static NDArray descended(Adam.Builder adam) {
        adam.optLearningRateTracker(Tracker.fixed(0.1f)).optClipGrad(0.5f).optWeightDecays(0.2f);
        try (Model model = Model.newInstance("descended")) {
            model.setBlock(Linear.builder().setUnits(1).optBias(false).build());
            model.getBlock().setInitializer(Initializer.ONES, "weight");
            var config = new DefaultTrainingConfig(Loss.l2Loss()).optOptimizer(adam.build());
            try (Trainer trainer = model.newTrainer(config)) {
                trainer.initialize(s(1, 4));
                try (GradientCollector collector = trainer.newGradientCollector()) {
                    collector.backward(trainer.forward(new NDList(b.uniform(2, 4))).head().sum());
                }
                trainer.step();
            }
            NDArray trained = model.getBlock().getParameters().valueAt(0).getArray();
            NDArray weight = b.manager.create(trained.toFloatArray());
            adam.build().update("weight", weight, b.uniform(4));
            return weight;
        }
    }

    private static Block frozen() {
        Block norm = BatchNorm.builder().build();
        norm.freezeParameters(true);
        return new SequentialBlock()
                .addSingleton(x -> x.toType(DataType.FLOAT32, false))
                .add(norm)
                .add(linear(2));
    }

    /** What DJL's arrays mean in a way of their own. */
    private static void arrays() {
        b.function(
                "where-rows",
                x ->
                        NDArrays.where(
                                b.manager.create(new boolean[] {true, false, true}), x, x.square()),
                3,
                3);
        b.function("gather-nd", x -> x.gatherNd(b.below(2, 2, 4)), 3, 2, 2);
        b.function(
                "negative-positions",
                x -> x.get(":, {}", b.manager.create(new long[] {-1, 0, -2})),
                3,
                4);
        b.function("tile", x -> x.tile(new long[] {2, 1, 2}).repeat(s(12)).tile(1, 2), 3, 2);
        b.function(
                "norms", x -> x.norm().add(x.norm(1, new int[] {1}, true)).add(x.trace(1)), 3, 4);
        b.function("tied-maximum", x -> Pool.globalMaxPool1d(x.repeat(2, 2)), 3, 2, 2);
        b.function("across-rows", x -> x.reshape(6, 2).gatherNd(b.below(6, 1, 3)), 3, 2, 2);
        b.function(
                "pt-set",
                x -> {
                    NDArray y = x.mul(2);
                    y.set(x.sum(new int[] {1}).gt(0), 5);
                    y.set(new NDIndex(":, 0"), -1);
                    y.set(new NDIndex("1:3, 2"), x.get(":2, 1"));
                    return y;
                },
                4,
                3);
        b.value("mask", () -> b.normal(3, 2, 2).booleanMask(b.normal(3, 2).gt(0)));
        b.value(
                "reversed",
                () ->
                        NDArrays.powi(
                                2,
                                NDArrays.divi(
                                        3,
                                        NDArrays.modi(5, NDArrays.subi(4, b.uniform(5))).add(1))));
        b.value("half", () -> b.normal(5).toType(DataType.FLOAT16, false).reshape(5, 1));
        b.function("pt-scalar-type", x -> x.mul(b.manager.create(0.5)), 3, 2);
        b.function(
                "pt-indices",
                x ->
                        x.get(
                                "{}, 1:, {}",
                                b.ids(3, 2, 1),
                                b.manager.create(new boolean[] {true, false, true})),
                3,
                3,
                3);
        b.function(
                "pt-scatter",
                x ->
                        x.mul(2)
                                .scatter(
                                        b.manager.create(new long[][] {{2, 0}, {1, 3}}),
                                        x.get(":2, :2").square(),
                                        1),
                3,
                4);
        b.value(
                "pt-put",
                () -> {
                    NDArray x = b.normal(2, 3);
                    return x.put(b.manager.create(new long[] {-1, 1}), b.normal(2)).concat(x);
                });
        b.value("pt-middles", () -> b.normal(3, 4).median().stack(b.normal(3, 4).percentile(30)));
        b.function(
                "pt-spectrum",
                x -> x.stft(6, 3, true, b.manager.hanningWindow(6), true, true).real(),
                2,
                7);
        b.function(
                "pt-fourier",
                x -> x.rfft(5, 0).conj().irfft(4, 0).fft2(new long[] {3, 2}).ifft(2).real(),
                4,
                3);
    }
}
