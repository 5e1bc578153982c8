package dev.trainbridge.training.hyperparameter;

import dev.trainbridge.MalformedModelException;
import dev.trainbridge.Model;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.files.Home;
import dev.trainbridge.internal.remote.RemoteSearch;
import dev.trainbridge.internal.search.Dimension;
import dev.trainbridge.internal.search.Reports;
import dev.trainbridge.internal.search.TrialJvm;
import dev.trainbridge.internal.training.Access;
import dev.trainbridge.metric.Metrics;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.training.EasyTrain;
import dev.trainbridge.training.Trainer;
import dev.trainbridge.training.TrainingConfig;
import dev.trainbridge.training.TrainingResult;
import dev.trainbridge.training.dataset.Dataset;
import dev.trainbridge.training.dataset.RandomAccessDataset;
import dev.trainbridge.training.hyperparameter.param.HpSet;
import dev.trainbridge.training.listener.EarlyStoppingListener;
import dev.trainbridge.translate.TranslateException;
import dev.trainbridge.util.Pair;
import java.io.IOException;
import java.io.Serializable;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.TreeMap;

/**
 * Searches for the hyperparameters with the least validation loss.
 *
 * <p>Each trial runs in a JVM of its own, which sees only that trial's GPUs. It gets a serialized
 * copy of this object, so fields that are not transient must be serializable, and what a trial
 * changes in them is not seen here.
 */
public abstract class EasyHpo implements Serializable {
    private static final long serialVersionUID = 1L;
    private static final String SAVED_NAME = "model";

    public EasyHpo() {}

    /** Runs the search, and returns the best trial's own model and results. */
    public Pair<Model, TrainingResult> fit() throws IOException, TranslateException {
        Map<String, Object> options = new HashMap<>();
        options.put("trials", numHyperParameterTests());
        options.put("parallel", numParallelTests());
        options.put("gpus_per_trial", gpusPerTest());
        options.put("storage", storage() == null ? null : Home.absolute(storage()));
        options.put("prune", pruneTests());
        options.put("seed", Randomness.stream().nextInt(Integer.MAX_VALUE));
        Path best =
                RemoteSearch.run(
                        Access.DIMENSION.of(setupHyperParams()).entries(),
                        options,
                        TrialJvm.arguments(getClass(), TrialMain.class),
                        TrialJvm.pack(this));
        Model model = buildModel(valuesIn(best));
        try {
            model.load(best, SAVED_NAME);
        } catch (MalformedModelException e) {
            model.close();
            throw new IOException("buildModel must give the same block for the same values.", e);
        }
        TrainingResult result = resultIn(best);
        saveModel(model, result);
        return new Pair<>(model, result);
    }

    protected abstract HpSet setupHyperParams();

    /** Returns the data to train on for TRAIN, and to validate on for TEST. */
    protected abstract RandomAccessDataset getDataset(Dataset.Usage usage) throws IOException;

    /** Returns a config with {@code TrainingListener.Defaults}, which record the loss. */
    protected abstract TrainingConfig setupTrainingConfig(HpSet hpVals);

    protected abstract Model buildModel(HpSet hpVals);

    protected abstract Shape inputShape(HpSet hpVals);

    protected abstract int numEpochs(HpSet hpVals);

    protected abstract int numHyperParameterTests();

    /** Called with the best model. By default it does nothing. */
    protected void saveModel(Model model, TrainingResult result) throws IOException {}

    /** Returns how many trials run at once, or null for as many as there are GPUs for, else one. */
    protected Integer numParallelTests() {
        return null;
    }

    /** Returns each trial's whole GPUs or part of one, or null for one where there are any. */
    protected Double gpusPerTest() {
        return null;
    }

    /** Returns a folder with which a killed search resumes, or null for a temporary one. */
    protected Path storage() {
        return null;
    }

    /** Returns whether a trial is ended once its validation loss is worse than the median. */
    protected boolean pruneTests() {
        return true;
    }

    TrainingResult runTrial(Path folder, Reports reports) throws IOException, TranslateException {
        HpSet values = valuesIn(folder);
        try (Model model = buildModel(values);
                Trainer trainer = model.newTrainer(setupTrainingConfig(values))) {
            trainer.setMetrics(new Metrics());
            trainer.initialize(inputShape(values));
            int epochs = numEpochs(values);
            Dataset training = getDataset(Dataset.Usage.TRAIN);
            Dataset validation = getDataset(Dataset.Usage.TEST);
            try {
                for (int epoch = 1; epoch <= epochs; epoch++) {
                    EasyTrain.fit(trainer, 1, training, validation);
                    // After the last epoch there is nothing to save by pruning.
                    if (epoch < epochs) {
                        reports.send(epoch, validateLossOf(trainer));
                    }
                }
            } catch (EarlyStoppingListener.EarlyStoppedException stopped) {
                System.out.println(stopped.getMessage());
            }
            validateLossOf(trainer);
            model.save(folder, SAVED_NAME);
            return trainer.getTrainingResult();
        }
    }

    private static float validateLossOf(Trainer trainer) {
        Float loss = trainer.getTrainingResult().getValidateLoss();
        if (loss == null) {
            throw new IllegalStateException(
                    "No loss was recorded. Add TrainingListener.Defaults.basic() to the config.");
        }
        return loss;
    }

    private HpSet valuesIn(Path folder) throws IOException {
        Map<?, ?> sampled = (Map<?, ?>) TrialMain.read(folder, "trial.json").get("params");
        return (HpSet)
                Access.DIMENSION.of(setupHyperParams())
                        .value()
                        .apply(name -> Dimension.numberIn(sampled.get(name)));
    }

    private static TrainingResult resultIn(Path folder) throws IOException {
        Map<?, ?> outcome = TrialMain.read(folder, "outcome.json");
        Map<String, Float> evaluations = new TreeMap<>();
        ((Map<?, ?>) outcome.get("evaluations"))
                .forEach(
                        (name, value) ->
                                evaluations.put((String) name, ((Number) value).floatValue()));
        TrainingResult result = new TrainingResult();
        result.setEpoch(((Long) outcome.get("epoch")).intValue());
        result.setEvaluations(evaluations);
        return result;
    }
}
