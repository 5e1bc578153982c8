package dev.trainbridge.djl.array;

import ai.djl.ndarray.NDArray;
import ai.djl.training.evaluator.Accuracy;
import ai.djl.training.loss.SigmoidBinaryCrossEntropyLoss;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.Summands;
import java.util.concurrent.atomic.AtomicBoolean;

/**
 * Formulas of DJL's own that go wrong in silence. They are noticed by the operations that they
 * call, so it does not matter what wraps them, or whether a trainer knows of them.
 */
public final class Pitfalls {
    private static final StackWalker STACK =
            StackWalker.getInstance(StackWalker.Option.RETAIN_CLASS_REFERENCE);
    private static final ThreadLocal<Summands> LOG_LIKELIHOODS = new ThreadLocal<>();
    private static final AtomicBoolean HAS_WARNED = new AtomicBoolean();

    private Pitfalls() {}

    /** Throws if lowering this loss would make the labels less likely. */
    public static void requireRightSign(NDArray loss) {
        Summands logs = LOG_LIKELIHOODS.get();
        if (logs != null
                && Recording.isDifferentiating()
                && logs.areOnlyAddedTo(DjlManager.unwrap(loss))) {
            throw new IllegalArgumentException(
                    "DJL's SigmoidBinaryCrossEntropyLoss has the wrong sign when fromSigmoid is"
                            + " true, so training would teach the opposite of the labels. Give it"
                            + " the logits, with no sigmoid and fromSigmoid false, or negate its"
                            + " weight: Loss.sigmoidBinaryCrossEntropyLoss(name, -1, true).");
        }
    }

    /** Is told that this thread's collector has closed. */
    public static void forgetLosses() {
        LOG_LIKELIHOODS.remove();
    }

    /** Lets a warning that has been given come once more, as for a new trainer. */
    public static void warnAgain() {
        HAS_WARNED.set(false);
    }

    /** That loss takes a logarithm only of what a sigmoid has given. */
    static void noteLog(NDArray result) {
        if (Recording.isDifferentiating() && isCalledBy(SigmoidBinaryCrossEntropyLoss.class)) {
            if (LOG_LIKELIHOODS.get() == null) {
                LOG_LIKELIHOODS.set(new Summands());
            }
            LOG_LIKELIHOODS.get().add(DjlManager.unwrap(result));
        }
    }

    static void noteArgMaxOfOne() {
        if (!HAS_WARNED.get() && isCalledBy(Accuracy.class) && !HAS_WARNED.getAndSet(true)) {
            System.getLogger("dev.trainbridge")
                    .log(
                            System.Logger.Level.WARNING,
                            "DJL's Accuracy was given one logit for each row. It picks the greatest"
                                    + " of a row's scores, so its figure means nothing, whatever"
                                    + " the model does. Use new BinaryAccuracy() for a logit, or"
                                    + " new BinaryAccuracy(0.5f) for a probability.");
        }
    }

    private static boolean isCalledBy(Class<?> kind) {
        return STACK.walk(
                frames ->
                        frames.map(StackWalker.StackFrame::getDeclaringClass)
                                .dropWhile(own -> own.getPackage() == Pitfalls.class.getPackage())
                                .limit(1)
                                .anyMatch(kind::equals));
    }
}
