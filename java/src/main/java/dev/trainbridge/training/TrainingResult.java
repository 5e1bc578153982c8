package dev.trainbridge.training;

import dev.trainbridge.internal.Json;
import java.util.Map;
import java.util.TreeMap;

/**
 * The epochs so far, and the last one's evaluations under keys such as {@code validate_Accuracy}.
 */
public class TrainingResult {
    private int epoch;
    private Map<String, Float> evaluations = Map.of();

    public TrainingResult() {}

    public Float getTrainLoss() {
        return getTrainEvaluation("loss");
    }

    public Float getValidateLoss() {
        return getValidateEvaluation("loss");
    }

    /** Returns an evaluator's value on the training data, or null. */
    public Float getTrainEvaluation(String key) {
        return evaluations.get("train_" + key);
    }

    /** Returns an evaluator's value on the validation data, or null. */
    public Float getValidateEvaluation(String key) {
        return evaluations.get("validate_" + key);
    }

    public int getEpoch() {
        return epoch;
    }

    public void setEpoch(int epoch) {
        this.epoch = epoch;
    }

    public Map<String, Float> getEvaluations() {
        return evaluations;
    }

    public void setEvaluations(Map<String, Float> evaluations) {
        this.evaluations = evaluations;
    }

    @Override
    public String toString() {
        return Json.write(new TreeMap<>(Map.of("epoch", epoch, "evaluations", evaluations)));
    }
}
