package dev.trainbridge.djl;

import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.training.TrainingConfig;
import ai.djl.training.evaluator.Accuracy;
import ai.djl.training.evaluator.Evaluator;
import ai.djl.util.Pair;

import java.util.List;

/** Accuracy over the tokens that a pretrained model's loss scores. DJL's would count padding. */
final class TokenAccuracy extends Accuracy {
    private final PretrainedLoss loss;

    private TokenAccuracy(String name, PretrainedLoss loss) {
        super(name);
        this.loss = loss;
    }

    /** Returns the evaluators, with one of these for each of DJL's own where the loss needs it. */
    static List<Evaluator> replacing(TrainingConfig config) {
        if (!(config.getLossFunction() instanceof PretrainedLoss loss && loss.scoresTokens)) {
            return config.getEvaluators();
        }
        return config.getEvaluators().stream()
                .map(x -> x.getClass() == Accuracy.class ? new TokenAccuracy(x.getName(), loss) : x)
                .toList();
    }

    @Override
    protected Pair<Long, NDArray> accuracyHelper(NDList labels, NDList predictions) {
        NDArray logits = predictions.head();
        long[] targets = loss.targetsOf(labels.head(), logits);
        NDArray chosen = logits.argMax(logits.getShape().dimension() - 1);
        NDArray wanted = logits.getManager().create(targets, chosen.getShape());
        return new Pair<>(PretrainedLoss.count(targets), chosen.eq(wanted).countNonzero());
    }
}
