import ai.djl.Device;
import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Block;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.repository.zoo.Criteria;
import ai.djl.training.EasyTrain;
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
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.stream.Stream;

/**
 * Fine-tunes the tiny models in a folder, each in one named TASK+MODEL or TASK+MODEL+lora. The
 * other arguments are the counts of devices, or "everyday" for all else that a program does with
 * them.
 */
public final class FineTuning {
    private static final String CLASSIFIER = "text-classification+distilbert+lora";
    private static final String WRITER = "text-generation+llama+lora";
    private static final int ROWS = 7;
    private static final int EPOCHS = Integer.getInteger("epochs", 1);
    private static final Map<String, Object> REPORT = new HashMap<>();
    private static Path root;

    public static void main(String[] args) throws Exception {
        root = Path.of(args[0]);
        List<String> names = Files.readAllLines(root.resolve("names"));
        for (String work : List.of(args).subList(1, args.length)) {
            if (work.equals("everyday")) {
                for (String name : names) {
                    reopen(name);
                }
                accumulateAndResume();
                freeze();
                reload();
                refuse();
                scorePadding();
            } else {
                for (String name : names) {
                    tune(name, Integer.parseInt(work));
                }
            }
        }
        Files.writeString(root.resolve("report.json"), JsonUtils.toJson(REPORT));
    }

    private static void tune(String name, int devices) throws Exception {
        try (Model model = pretrained(name);
                Trainer trainer = model.newTrainer(config(name, devices))) {
            Trainbridge.savePretrained(model, root.resolve(name + "/start"));
            EasyTrain.fit(trainer, EPOCHS, data(model, name, ROWS), data(model, name, 2 * ROWS));
            Trainbridge.savePretrained(model, root.resolve(name + "/tuned-" + devices));
            REPORT.put(name + " loss " + devices, trainer.getTrainingResult().getValidateLoss());
            Float accuracy = trainer.getTrainingResult().getValidateEvaluation("Accuracy");
            REPORT.put(name + " accuracy", accuracy);
            if (name.startsWith("text2text")) {
                refused("target", () -> trainer.evaluate(arrays(model, name, "inputs")));
            }
            REPORT.put(name + " elements", elements(model.getBlock()));
        }
    }

    private static void reopen(String name) throws Exception {
        Criteria<NDList, NDList> criteria =
                Criteria.builder()
                        .setTypes(NDList.class, NDList.class)
                        .optModelPath(root.resolve(name + "/tuned-3"))
                        .build();
        try (var model = criteria.loadModel();
                var predictor = model.newPredictor()) {
            NDList inputs = arrays(model, name, "inputs");
            if (name.startsWith("text2text")) {
                inputs.addAll(arrays(model, name, "labels"));
            }
            Collections.reverse(inputs); // They have names.
            REPORT.put(name + " outputs", predictor.predict(inputs).head().toFloatArray());
            if (name.contains("-generation")) {
                Map<String, ?> options = Map.of("max_new_tokens", 5);
                REPORT.put(name + " text", Trainbridge.generate(model, "w3 w4 w5", options));
                if (name.equals(WRITER)) {
                    String first = Trainbridge.generate(model, "w3", Map.of("max_new_tokens", 1));
                    options = Map.of("max_new_tokens", 5, "stop_strings", List.of(first.strip()));
                    String stopped = Trainbridge.generate(model, "w3", options);
                    REPORT.put("stopped", List.of(first, stopped));
                }
            }
        }
    }

    private static void accumulateAndResume() throws Exception {
        try (Model model = pretrained(WRITER);
                Trainer trainer = model.newTrainer(config(WRITER, 1).optAccumulate(2))) {
            Trainbridge.fit(trainer, 1, data(model, WRITER, 4), null);
            Trainbridge.savePretrained(model, root.resolve(WRITER + "/accumulated"));
        }
        for (int epochs = 1; epochs <= 2; epochs++) {
            try (Model model = pretrained(WRITER);
                    Trainer trainer = model.newTrainer(config(WRITER, 1))) {
                Dataset data = data(model, WRITER, ROWS);
                Trainbridge.fit(trainer, epochs, data, null, root.resolve("run"), 0);
                Trainbridge.savePretrained(model, root.resolve(WRITER + "/resumed"));
                Trainbridge.save(trainer, root.resolve("checkpoint"));
                model.save(root, "adapter");
            }
        }
        try (Model model = Model.newInstance("loaded")) {
            model.load(root.resolve(WRITER + "/tuned-1"));
            try (Trainer trainer = model.newTrainer(config(WRITER, 1))) {
                EasyTrain.fit(trainer, 1, data(model, WRITER, ROWS), null);
                Trainbridge.savePretrained(model, root.resolve(WRITER + "/continued"));
            }
        }
        System.setProperty("trainbridge.precision", "bf16");
        try (Model model = pretrained(WRITER);
                Trainer trainer = model.newTrainer(config(WRITER, 1))) {
            EasyTrain.fit(trainer, 1, data(model, WRITER, ROWS), null);
            Trainbridge.savePretrained(model, root.resolve(WRITER + "/bf16"));
        } finally {
            System.clearProperty("trainbridge.precision");
        }
    }

    /** Trains a head of Java's on a frozen model, and then the two. */
    private static void freeze() throws Exception {
        String name = "feature-extraction+bert";
        Block base = Trainbridge.fromPretrained(source(name), "feature-extraction", Map.of());
        base.freezeParameters(true);
        try (Model model = Model.newInstance("headed");
                Model part = Model.newInstance("part")) {
            model.setBlock(
                    new SequentialBlock().add(base).add(Linear.builder().setUnits(16).build()));
            part.setBlock(base);
            try (Trainer trainer = model.newTrainer(config(name, 1))) {
                trainer.initialize(new Shape(1, 6), new Shape(1, 6));
                for (String stage : List.of("frozen", "thawed")) {
                    EasyTrain.fit(trainer, 1, data(model, name, ROWS), null);
                    REPORT.put(stage + " elements", elements(base));
                    Trainbridge.savePretrained(part, root.resolve(name + "/" + stage));
                    model.getBlock().freezeParameters(false);
                }
            }
            base.freezeParameters(true);
            part.load(root.resolve(name + "/thawed"));
            part.newTrainer(config(name, 1)).close();
            REPORT.put("reloaded elements", elements(part.getBlock()));
            refused("part", () -> Trainbridge.generate(model, "w3", Map.of()));
        }
    }

    /** Loads into a block that is new, and into one that a predictor has. */
    private static void reload() throws Exception {
        String name = "token-classification+roberta";
        try (Model model = Model.newInstance("tuned");
                Model fresh = pretrained(name);
                Model adapter = pretrained(WRITER);
                var predictor = fresh.newPredictor(new NoopTranslator())) {
            adapter.load(root, "adapter");
            Trainbridge.savePretrained(adapter, root.resolve(WRITER + "/reloaded"));
            model.load(root.resolve(name + "/tuned-3"));
            NDArray frozen = model.getBlock().getParameters().get("classifier.bias").getArray();
            refused("edit", () -> frozen.muli(2));
            model.getBlock().freezeParameters(false, p -> p.getName().startsWith("classifier"));
            model.newTrainer(config(name, 1)).close();
            REPORT.put("head's elements", elements(model.getBlock()));
            NDList inputs = arrays(fresh, name, "inputs");
            fresh.load(root.resolve(name + "/tuned-3"));
            REPORT.put("followed", predictor.predict(inputs).head().toFloatArray());
            fresh.save(root, "whole");
            try (Model again = pretrained(name);
                    var other = again.newPredictor(new NoopTranslator())) {
                again.load(root, "whole");
                REPORT.put("from parameters", other.predict(inputs).head().toFloatArray());
            }
        }
    }

    private static void refuse() throws Exception {
        String source = source(CLASSIFIER);
        refused("task", () -> Trainbridge.fromPretrained(source, "summarization", Map.of()));
        String custom = root.resolve("custom").toString();
        refused("code", () -> Trainbridge.fromPretrained(custom, "text-generation", Map.of()));
        try (Model model = pretrained(CLASSIFIER);
                var predictor = model.newPredictor(new NoopTranslator())) {
            refused("generate", () -> Trainbridge.generate(model, "w3", Map.of()));
            NDArray ids = model.getNDManager().ones(new Shape(1, 2));
            refused("inputs", () -> predictor.predict(new NDList(ids, ids, ids, ids)));
            System.setProperty("trainbridge.shardWeights", "true");
            refused("alone", () -> model.newTrainer(config(CLASSIFIER, 1)));
            System.clearProperty("trainbridge.shardWeights");
            refused(
                    "folder",
                    () -> saved(() -> Trainbridge.savePretrained(model, Path.of(source))));
        }
        try (Model model = Model.newInstance("adapter")) {
            String other = root.resolve("other").toString();
            model.setBlock(Trainbridge.fromPretrained(other, "text-generation", Map.of("lora", 2)));
            try (Trainer trainer = model.newTrainer(config(WRITER, 1))) {
                Path file = root.resolve("checkpoint");
                refused("base", () -> saved(() -> Trainbridge.load(trainer, file)));
            }
            NDArray before = model.getBlock().getParameters().valueAt(0).getArray();
            refused("params", () -> saved(() -> model.load(root)));
            REPORT.put("kept", before == model.getBlock().getParameters().valueAt(0).getArray());
            refused("whole", () -> saved(() -> model.load(Path.of(other))));
            Trainbridge.savePretrained(model, root.resolve("both"));
            model.save(root.resolve("both"), "adapter");
            refused("both", () -> saved(() -> model.load(root.resolve("both"))));
        }
    }

    private static void scorePadding() {
        try (NDManager manager = NDManager.newBaseManager();
                var collector = Engine.getInstance().newGradientCollector()) {
            NDArray logits = manager.arange(6f).reshape(1, 2, 3).duplicate();
            logits.setRequiresGradient(true);
            NDList labels = new NDList(manager.create(new long[][] {{-100, -100}}));
            Loss loss = Trainbridge.pretrainedLoss("token-classification");
            NDArray value = loss.evaluate(labels, new NDList(logits));
            collector.backward(value);
            float gradient = logits.getGradient().abs().sum().getFloat();
            REPORT.put("padding", List.of(value.getFloat(), gradient));
        }
    }

    private static Model pretrained(String name) {
        Engine.getInstance().setRandomSeed(0);
        Map<String, Object> options = new HashMap<>();
        if (name.contains("classification")) {
            options.putAll(Map.of("num_labels", 3, "ignore_mismatched_sizes", true));
        }
        if (name.endsWith("+lora")) {
            Map<String, ?> filters = Map.of("r", 2, "target_modules", List.of("convolution"));
            options.put("lora", name.contains("resnet") ? filters : 2);
        }
        Model model = Model.newInstance(name);
        model.setBlock(Trainbridge.fromPretrained(source(name), name.split("\\+")[0], options));
        return model;
    }

    private static TrainbridgeConfig config(String name, int devices) {
        Loss loss =
                switch (name.split("\\+")[0]) {
                    case "feature-extraction" -> Loss.l2Loss();
                    case "text-classification" -> Loss.softmaxCrossEntropyLoss();
                    default -> Trainbridge.pretrainedLoss(name.split("\\+")[0]);
                };
        TrainbridgeConfig config = new TrainbridgeConfig(loss);
        config.optDevices(Collections.nCopies(devices, Device.cpu()).toArray(Device[]::new))
                .optOptimizer(Optimizer.sgd().setLearningRateTracker(Tracker.fixed(0.1f)).build())
                .addTrainingListeners(new EvaluatorTrainingListener());
        if (name.startsWith("token") || name.contains("-generation")) {
            config.addEvaluator(new Accuracy());
        }
        return config;
    }

    private static Dataset data(Model model, String name, int rows) throws Exception {
        NDList inputs = arrays(model, name, "inputs");
        NDList labels = arrays(model, name, "labels");
        Stream.concat(inputs.stream(), labels.stream()).forEach(array -> array.setName(null));
        return new ArrayDataset.Builder()
                .setData(inputs.toArray(NDArray[]::new))
                .optLabels(labels.toArray(NDArray[]::new))
                .setSampling(rows, false)
                .build();
    }

    private static NDList arrays(Model model, String name, String kind) throws Exception {
        byte[] file = Files.readAllBytes(root.resolve(name + "/" + kind + ".npz"));
        return NDList.decode(model.getNDManager(), file);
    }

    private static String source(String name) {
        return root.resolve(name + "/source").toString();
    }

    private static long elements(Block block) {
        return block.getParameters().values().stream().mapToLong(p -> p.getArray().size()).sum();
    }

    private interface Action {
        void run() throws Exception;
    }

    private static Object saved(Action action) throws Exception {
        action.run();
        return "nothing";
    }

    private static void refused(String mistake, Callable<?> call) {
        try {
            REPORT.put("refused " + mistake, "Not refused: " + call.call());
        } catch (Exception e) {
            REPORT.put("refused " + mistake, e.getMessage());
        }
    }
}
