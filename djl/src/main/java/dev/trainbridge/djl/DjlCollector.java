package dev.trainbridge.djl;

import ai.djl.ndarray.NDArray;
import ai.djl.training.GradientCollector;
import dev.trainbridge.djl.array.Pitfalls;
import dev.trainbridge.internal.array.Goal;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.session.Collector;
import java.util.function.Function;

/** Records the operations of the thread that made it. */
class DjlCollector implements GradientCollector {
    private final Collector collector = new Collector();

    @Override
    public void backward(NDArray target) {
        backward(target, Goal::adding);
    }

    @Override
    public void zeroGradients() {
        Faults.run(collector::zeroGradients);
    }

    @Override
    public void close() {
        Pitfalls.forgetLosses();
        Faults.run(collector::close);
    }

    final void backward(NDArray target, Function<dev.trainbridge.ndarray.NDArray, Goal> goal) {
        Pitfalls.requireRightSign(target);
        Faults.run(() -> collector.backward(Across.ours(target), goal));
    }

    final Recording recording() {
        return collector.recording();
    }
}
