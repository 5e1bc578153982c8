package dev.trainbridge.internal.session;

import dev.trainbridge.engine.GradientException;
import dev.trainbridge.internal.array.Goal;
import dev.trainbridge.internal.array.Gradient;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.ndarray.NDArray;
import java.util.function.Function;

/** The recording behind either face's GradientCollector. */
public class Collector {
    private final Recording recording;

    /** Starts to record this thread's operations. */
    public Collector() {
        requireNone("A GradientCollector");
        recording = Recording.open(Recording.Purpose.COLLECTING, null);
    }

    public Recording recording() {
        return recording;
    }

    public static void requireNone(String subject) {
        if (Recording.isDifferentiating()) {
            throw new IllegalStateException(
                    subject
                            + " cannot begin while this thread is collecting gradients already."
                            + " Close the open GradientCollector first.");
        }
    }

    public void backward(NDArray target) {
        backward(target, Goal::adding);
    }

    /** Does the same, with a function that says how the gradients join those that are pending. */
    public void backward(NDArray target, Function<NDArray, Goal> goal) {
        if (Recording.current() != recording) {
            throw new IllegalStateException(
                    "backward was called outside its GradientCollector, which is closed or is"
                            + " another thread's. Call it inside the try block that computes the"
                            + " loss.");
        }
        NDArray scalar = target.getShape().isScalar() ? target : target.sum();
        if (recording.isCutOff(scalar)) {
            throw new GradientException(
                    "The target of backward uses an array from an earlier GradientCollector,"
                            + " through which no gradient can go any more. Compute it again inside"
                            + " this one, or keep one collector open for both. If it is meant as a"
                            + " constant, call stopGradient() on it.",
                    null);
        }
        if (!recording.needsGradient(scalar)) {
            throw new GradientException(
                    "The target of backward depends on nothing that takes a gradient. Compute it"
                        + " inside this GradientCollector, from a trainer's weights or from an"
                        + " array with setRequiresGradient(true), and see that nothing on the way"
                        + " stops the gradient.",
                    null);
        }
        recording.pursue(goal.apply(scalar));
    }

    public void zeroGradients() {
        Gradient.clearAll();
    }

    public void close() {
        recording.close();
    }
}
