package dev.trainbridge.djl;

import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.training.loss.Loss;
import dev.trainbridge.internal.Settings;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.LongStream;

/**
 * The cross-entropy that a Hugging Face model computes for its task: the mean over the labels that
 * are not padding. Which those are is found in Java, so that the devices need not meet for it.
 */
final class PretrainedLoss extends Loss {
    static final long PADDING = -100;

    // The divisor of a batch that is all padding, which then has no gradient and no weight.
    private static final float NEXT_TO_NOTHING = 1e-20f;
    private static final List<String> TASKS =
            List.of(
                    "text-classification",
                    "token-classification",
                    "question-answering",
                    "text-generation",
                    "text2text-generation",
                    "image-classification");

    final boolean scoresTokens;

    private final boolean predictsNext;
    private final boolean findsSpan;

    PretrainedLoss(String task) {
        super("CrossEntropy");
        Settings.check(
                TASKS.contains(task),
                "There is no ready loss for \"" + task + "\". Choose from " + TASKS + ".");
        scoresTokens = task.endsWith("-generation") || task.equals("token-classification");
        predictsNext = task.equals("text-generation");
        findsSpan = task.equals("question-answering");
    }

    @Override
    public NDArray evaluate(NDList labels, NDList predictions) {
        if (!findsSpan) {
            return mean(List.of(classesIn(labels.head())), predictions);
        }
        if (labels.size() > 1) {
            return mean(List.of(classesIn(labels.get(0)), classesIn(labels.get(1))), predictions);
        }
        long[] pairs = classesIn(labels.head());
        long[][] ends = new long[2][(pairs.length + 1) / 2];
        for (int i = 0; i < pairs.length; i++) {
            ends[i % 2][i / 2] = pairs[i];
        }
        return mean(List.of(ends), predictions);
    }

    /** Returns the class that each place is scored on, or {@link #PADDING}. */
    long[] targetsOf(NDArray labels, NDArray logits) {
        return targets(classesIn(labels), logits.getShape());
    }

    /** It ends in one sum over another, by which accumulated batches are weighed. */
    private NDArray mean(List<long[]> labels, NDList predictions) {
        NDManager manager = predictions.head().getManager();
        List<long[]> targets = new ArrayList<>();
        for (long[] each : labels) {
            targets.add(targets(each, predictions.get(targets.size()).getShape()));
        }
        float counted = targets.stream().mapToLong(PretrainedLoss::count).sum();
        NDArray total = null;
        for (int output = 0; output < targets.size(); output++) {
            NDArray logits = predictions.get(output);
            int last = logits.getShape().dimension() - 1;
            Shape places = logits.getShape().slice(0, last).add(1);
            long[] classes = targets.get(output).clone();
            // A span's start and end count alike, even if one is cut off more often.
            float weight = -counted / (targets.size() * count(classes));
            float[] weights = new float[classes.length];
            for (int i = 0; i < classes.length; i++) {
                weights[i] = classes[i] == PADDING ? 0 : weight;
                classes[i] = classes[i] == PADDING ? 0 : classes[i];
            }
            NDArray picked = logits.logSoftmax(last).gather(manager.create(classes, places), last);
            NDArray sum = picked.mul(manager.create(weights, places)).sum();
            total = total == null ? sum : total.add(sum);
        }
        return total.div(manager.create(new float[] {Math.max(counted, NEXT_TO_NOTHING)}).sum());
    }

    static long count(long[] targets) {
        return LongStream.of(targets).filter(target -> target != PADDING).count();
    }

    private long[] targets(long[] labels, Shape logits) {
        Settings.check(
                logits.tail() > 1 || findsSpan,
                "A model with one label gives a number, and no classes. Use Loss.l2Loss().");
        Settings.check(
                labels.length * logits.tail() == logits.size(),
                "Logits of shape "
                        + logits
                        + " cannot be scored by "
                        + labels.length
                        + " labels. Give one class for each row or token, and -100 for padding.");
        if (findsSpan) { // An answer may lie past the end of a text that was cut short.
            return LongStream.of(labels).map(at -> at < logits.tail() ? at : PADDING).toArray();
        }
        if (!predictsNext) {
            return labels;
        }
        long length = logits.get(logits.dimension() - 2);
        long[] next = new long[labels.length];
        for (int i = 0; i < next.length; i++) {
            next[i] = (i + 1) % length == 0 ? PADDING : labels[i + 1];
        }
        return next;
    }

    private static long[] classesIn(NDArray labels) {
        if (labels.getDataType() == DataType.INT64) {
            return labels.toLongArray();
        }
        Number[] numbers = labels.toArray();
        long[] classes = new long[numbers.length];
        for (int i = 0; i < classes.length; i++) {
            classes[i] = numbers[i].longValue();
            Settings.check(
                    classes[i] == numbers[i].doubleValue(),
                    "A label is no whole number. Give classes, or use one of DJL's losses.");
        }
        return classes;
    }
}
