import ai.djl.Device;
import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Parameter;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.training.EasyTrain;
import ai.djl.training.GradientCollector;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.evaluator.Accuracy;
import ai.djl.training.listener.EvaluatorTrainingListener;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import ai.djl.translate.NoopTranslator;
import ai.djl.util.JsonUtils;
import dev.trainbridge.djl.Trainbridge;
import dev.trainbridge.djl.TrainbridgeConfig;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.UnaryOperator;

/**
 * A rank of a job that shards the tiny models in a folder, which is laid out as for FineTuning. The
 * other arguments say what to do.
 */
public final class Sharded {
    private static final String WHOLE = "text-generation+llama";
    private static final String ADAPTED = "text-classification+llama+lora";
    private static final String SHARD = "trainbridge.shardWeights";
    private static final boolean IS_FIRST = "0".equals(System.getenv().getOrDefault("RANK", "0"));
    private static final Map<String, Object> REPORT = new HashMap<>();
    private static Path root;

    public static void main(String[] args) throws Exception {
        root = Path.of(args[0]);
        for (String work : List.of(args).subList(1, args.length)) {
            System.setProperty(SHARD, "true");
            boolean needsNoAudit = work.equals("resume") || work.equals("refuse"); // They are slow.
            System.setProperty("trainbridge.split", needsNoAudit ? "always" : "auto");
            switch (work) {
                case "train" -> train();
                case "resume" -> resume("resumed");
                case "resume-whole" -> {
                    System.clearProperty(SHARD);
                    resume("resumed-whole");
                }
                case "adapt" -> adapt();
                case "refuse" -> refuse();
                case "normalise" -> normalise();
                case "mxnet" -> askForMxnet();
                case "export" -> export();
                case "cards" -> keepOffCards();
                default -> compare(work);
            }
        }
        if (IS_FIRST) {
            Files.writeString(root.resolve("report.json"), JsonUtils.toJson(REPORT));
        }
    }

    /** Rank 0 alone predicts before the first batch, and saves and generates between the epochs. */
    private static void train() throws Exception {
        try (Model model = pretrained(WHOLE, Map.of())) {
            try (Trainer trainer = model.newTrainer(clipping())) {
                trainer.initialize(new Shape(1, 6));
                Trainbridge.fromPython("gauge:watch", Map.of("file", root + "/whole"));
                Trainbridge.savePretrained(model, root.resolve(WHOLE + "/start"));
                if (IS_FIRST) {
                    predict(model, WHOLE);
                    System.out.println(model.getBlock()); // It asks for the outputs' shapes.
                }
                fit(trainer, 1, "run");
                if (IS_FIRST) {
                    REPORT.put("outputs", predict(model, WHOLE));
                    REPORT.put("text", Trainbridge.generate(model, "w3 w4 w5", fewTokens()));
                }
                Trainbridge.savePretrained(model, root.resolve(WHOLE + "/once"));
                model.save(root, "params");
                trainer.evaluate(arrays(model, WHOLE, "inputs")); // It waits for rank 0's file.
                model.load(root, "params"); // Its new arrays must get their momentum back.
                if (IS_FIRST) {
                    Trainbridge.save(trainer, root.resolve("checkpoint"));
                }
                fit(trainer, 2, "run");
                REPORT.put("loss", trainer.getTrainingResult().getValidateLoss());
                REPORT.put("accuracy", trainer.getTrainingResult().getTrainEvaluation("Accuracy"));
            }
            Trainbridge.savePretrained(model, root.resolve(WHOLE + "/twice"));
        }
    }

    private static void resume(String stage) throws Exception {
        try (Model model = pretrained(WHOLE, Map.of());
                Trainer trainer = model.newTrainer(clipping())) {
            Trainbridge.load(trainer, root.resolve("checkpoint"));
            Trainbridge.fit(trainer, 1, data(model, WHOLE, 5), null);
            Trainbridge.savePretrained(model, root.resolve(WHOLE + "/" + stage));
        }
        try (Model model = pretrained(WHOLE, Map.of());
                Trainer trainer = model.newTrainer(clipping())) {
            fit(trainer, 3, "run");
            Trainbridge.savePretrained(model, root.resolve(WHOLE + "/thrice"));
        }
    }

    /** The last batch has one row. */
    private static void adapt() throws Exception {
        try (Model model = pretrained(ADAPTED, Map.of());
                Trainer trainer = model.newTrainer(config(ADAPTED, sgd(0)))) {
            trainer.initialize(new Shape(1, 6));
            Trainbridge.fromPython("gauge:watch", Map.of("file", root + "/adapted"));
            Trainbridge.savePretrained(model, root.resolve(ADAPTED + "/start"));
            EasyTrain.fit(trainer, 1, data(model, ADAPTED, 6), null);
            Trainbridge.savePretrained(model, root.resolve(ADAPTED + "/once"));
        }
    }

    /** Trains NAME in some WAY, as NAME/WAY says, with shards and without. */
    private static void compare(String work) throws Exception {
        String name = work.split("/")[0];
        String way = work.split("/")[1];
        System.setProperty("trainbridge.precision", way.equals("autocast") ? "bf16" : "fp32");
        for (String shards : List.of("true", "false")) {
            System.setProperty(SHARD, shards);
            Optimizer optimizer = way.equals("adam") ? Optimizer.adamW().build() : sgd(0.9f);
            Map<String, ?> type = Map.of("dtype", way.equals("narrow") ? "bfloat16" : "float32");
            try (Model model = pretrained(name, type);
                    Trainer trainer = model.newTrainer(config(name, optimizer))) {
                Trainbridge.savePretrained(model, root.resolve(name + "/start"));
                List<Parameter> parameters = model.getBlock().getParameters().values();
                for (int epoch = 0; epoch < (way.equals("thaw") ? 3 : 1); epoch++) {
                    if (way.equals("thaw")) {
                        parameters.get(0).freeze(epoch != 1);
                        parameters.get(3).freeze(epoch == 1);
                    }
                    EasyTrain.fit(trainer, 1, data(model, name, 7), data(model, name, 13));
                }
                if (way.equals("by-hand")) {
                    NDList inputs = arrays(model, name, "inputs");
                    backward(trainer, inputs, x -> x.mul(x.getFloat() / 100));
                    trainer.step();
                    try (GradientCollector collector = trainer.newGradientCollector()) {
                        NDArray first = trainer.forward(inputs).head().softmax(0); // It mixes rows.
                        collector.backward(first.mul(trainer.forward(inputs).head()).mean());
                    }
                    trainer.step();
                }
                Trainbridge.savePretrained(model, root.resolve(work + "-" + shards));
                REPORT.put(work + " " + shards, trainer.getTrainingResult().getValidateLoss());
            }
        }
        System.clearProperty("trainbridge.precision");
    }

    private static void refuse() throws Exception {
        try (Model model = pretrained(WHOLE, Map.of())) {
            refused("average", () -> model.newTrainer(clipping().optWeightAverage(0.9f)));
            refused("optimizer", () -> model.newTrainer(config(WHOLE, new Still())));
            Device[] two = {Device.cpu(), Device.cpu()};
            refused("devices", () -> model.newTrainer(clipping().optDevices(two)));
            System.setProperty("trainbridge.graphs", "true");
            refused("graphs", () -> model.newTrainer(clipping()));
            System.clearProperty("trainbridge.graphs");
            SequentialBlock network = new SequentialBlock().add(model.getBlock());
            model.setBlock(network.add(Linear.builder().setUnits(2).build()));
            refused("layers", () -> model.newTrainer(clipping()));
            network.removeLastBlock();
            try (Trainer trainer = model.newTrainer(clipping())) {
                trainer.initialize(new Shape(1, 6));
                refuseInLoop(trainer);
            }
        }
    }

    private static void refuseInLoop(Trainer trainer) throws Exception {
        Model model = trainer.getModel();
        NDList inputs = arrays(model, WHOLE, "inputs");
        NDArray weight = model.getBlock().getParameters().valueAt(0).getArray();
        refused("penalty", () -> backward(trainer, inputs, x -> x.add(weight.square().sum())));
        backward(trainer, inputs, x -> x.mul(Float.NaN));
        refused("gradient", () -> weight.getGradient().toFloatArray());
        refused("nan", trainer::step);
        NDList own = new NDList(inputs.head().get(IS_FIRST ? ":5" : ":6"));
        refused("batches", () -> backward(trainer, own, x -> x));
        backward(trainer, inputs, x -> x);
        trainer.step();
        REPORT.put("weight", weight.sum().getFloat());
        if (IS_FIRST) { // The other rank is closing its trainer.
            refused("evaluate", () -> trainer.evaluate(inputs));
        }
    }

    private static void normalise() {
        String name = "image-classification+resnet";
        try (Model model = pretrained(name, Map.of("ignore_mismatched_sizes", true));
                Trainer trainer = model.newTrainer(config(name, sgd(0)))) {
            refused("statistics", () -> trainer.initialize(new Shape(1, 3, 8, 8)));
        }
    }

    private static void askForMxnet() {
        System.setProperty("trainbridge.engine", "MXNet");
        try (Model model = pretrained(WHOLE, Map.of());
                Trainer trainer = model.newTrainer(clipping())) {
            refused("mxnet", () -> trainer.initialize(new Shape(1, 6)));
        }
        System.clearProperty("trainbridge.engine");
    }

    /** Rank 0 alone does so, while the other goes on to the next epoch. */
    private static void export() throws Exception {
        try (Model model = pretrained(WHOLE, Map.of());
                Trainer trainer = model.newTrainer(clipping())) {
            Trainbridge.fit(trainer, 1, data(model, WHOLE, 5), null);
            if (IS_FIRST) {
                NDList example = arrays(model, WHOLE, "inputs");
                Trainbridge.export(trainer, root.resolve("model.onnx"), example);
            }
            Trainbridge.fit(trainer, 1, data(model, WHOLE, 5), null);
        }
    }

    private static void keepOffCards() throws Exception {
        try (Model model = pretrained(WHOLE, Map.of())) {
            try (Trainer trainer = model.newTrainer(clipping())) {
                trainer.initialize(new Shape(1, 6));
                Trainbridge.save(trainer, root.resolve("checkpoint"));
                Trainbridge.savePretrained(model, root.resolve(WHOLE + "/start"));
                Trainbridge.fromPython("gauge:peak", Map.of("file", root + "/peak"));
                fit(trainer, 1, "run");
                refused("card", () -> Trainbridge.generate(model, "w3", fewTokens()));
                REPORT.put("outputs", predict(model, WHOLE));
            }
            REPORT.put("text", Trainbridge.generate(model, "w3 w4 w5", fewTokens()));
            Trainbridge.savePretrained(model, root.resolve(WHOLE + "/once"));
        }
    }

    private static void backward(Trainer trainer, NDList inputs, UnaryOperator<NDArray> loss) {
        try (GradientCollector collector = trainer.newGradientCollector()) {
            collector.backward(loss.apply(trainer.forward(inputs).head().square().mean()));
        }
    }

    private static void fit(Trainer trainer, int epochs, String folder) throws Exception {
        Model model = trainer.getModel();
        Dataset train = data(model, WHOLE, 5);
        Trainbridge.fit(trainer, epochs, train, data(model, WHOLE, 13), root.resolve(folder), 0);
    }

    private static float[] predict(Model model, String name) throws Exception {
        try (var predictor = model.newPredictor(new NoopTranslator(), Device.cpu())) {
            return predictor.predict(arrays(model, name, "inputs")).head().toFloatArray();
        }
    }

    private static Map<String, ?> fewTokens() {
        return Map.of("max_new_tokens", 5);
    }

    /** Each rank draws another head, and must take rank 0's. */
    private static Model pretrained(String name, Map<String, ?> more) {
        Engine.getInstance().setRandomSeed(IS_FIRST ? 0 : 1);
        Map<String, Object> options = new HashMap<>(more);
        if (name.contains("classification")) {
            options.put("num_labels", 3);
        }
        if (name.endsWith("+lora")) {
            options.put("lora", 2);
        }
        String source = root.resolve(name + "/source").toString();
        Model model = Model.newInstance(name);
        model.setBlock(Trainbridge.fromPretrained(source, name.split("\\+")[0], options));
        return model;
    }

    private static Optimizer sgd(float momentum) {
        Tracker rate = Tracker.fixed(0.1f);
        return Optimizer.sgd().setLearningRateTracker(rate).optMomentum(momentum).build();
    }

    private static TrainbridgeConfig clipping() {
        TrainbridgeConfig config = config(WHOLE, sgd(0.9f)).optAccumulate(2).optClipGradNorm(2);
        config.addEvaluator(new Accuracy());
        return config;
    }

    private static TrainbridgeConfig config(String name, Optimizer optimizer) {
        String task = name.split("\\+")[0];
        boolean hasNoLoss = task.equals("feature-extraction");
        TrainbridgeConfig config =
                new TrainbridgeConfig(hasNoLoss ? Loss.l2Loss() : Trainbridge.pretrainedLoss(task));
        config.optOptimizer(optimizer).addTrainingListeners(new EvaluatorTrainingListener());
        return config;
    }

    private static Dataset data(Model model, String name, int rows) throws Exception {
        return new ArrayDataset.Builder()
                .setData(arrays(model, name, "inputs").toArray(NDArray[]::new))
                .optLabels(arrays(model, name, "labels").toArray(NDArray[]::new))
                .setSampling(rows, false)
                .build();
    }

    private static NDList arrays(Model model, String name, String kind) throws Exception {
        byte[] file = Files.readAllBytes(root.resolve(name + "/" + kind + ".npz"));
        return NDList.decode(model.getNDManager(), file);
    }

    private static final class Still extends Optimizer {
        Still() {
            super(Optimizer.sgd());
        }

        @Override
        public void update(String id, NDArray weight, NDArray gradient) {}
    }

    private static void refused(String mistake, Runnable call) {
        try {
            call.run();
            REPORT.put("refused " + mistake, "Not refused");
        } catch (RuntimeException e) {
            REPORT.put("refused " + mistake, e.getMessage());
        }
    }
}
