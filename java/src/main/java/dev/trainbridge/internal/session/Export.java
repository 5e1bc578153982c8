package dev.trainbridge.internal.session;

import dev.trainbridge.engine.Engine;
import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.array.Copies;
import dev.trainbridge.internal.array.Executor;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.remote.RemoteTrainer;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.function.UnaryOperator;

/**
 * Exports a block. A recording has fixed sizes and an export has free ones, so the block is
 * recorded at several, from which Python works out all the others.
 */
record Export(
        Engine engine,
        UnaryOperator<NDList> forward,
        Executor devices,
        RemoteTrainer remote,
        NDList example) {
    private static final long[] ROWS = {2, 3, 5};
    private static final long[] EXTRA_LENGTHS = {0, 1, 3};

    /** Frees the rows, and the first other axis that the block takes at any length. */
    void write(Path file) {
        BatchRows.of(example, new NDList());
        List<String> names =
                example.stream().map(array -> Objects.toString(array.getName(), "")).toList();
        Shape first = example.head().getShape();
        for (int axis = 1;
                axis < Math.min(first.dimension(), 3) && first.dimension() <= 3;
                axis++) {
            int along = axis;
            int[] free =
                    example.stream()
                            .map(NDArray::getShape)
                            .mapToInt(
                                    shape ->
                                            shape.dimension() > along
                                                            && shape.get(along) == first.get(along)
                                                    ? along
                                                    : 0)
                            .toArray();
            try {
                // Shorter ones if there can be, since a table of positions may end at this length.
                write(
                        file,
                        names,
                        free,
                        first.get(axis) < 6 ? Math.max(first.get(axis), 2) : first.get(axis) - 4);
                return;
            } catch (IllegalArgumentException | IndexOutOfBoundsException | EngineException fixed) {
                continue; // The block needs this axis as it is. Any other fault comes again below.
            }
        }
        write(file, names, new int[example.size()], 0);
    }

    private void write(Path file, List<String> names, int[] free, long length) {
        try (NDManager scratch = engine.newBaseManager()) {
            List<RemoteTrainer.Sample> samples = new ArrayList<>();
            for (long extra : length == 0 ? new long[1] : EXTRA_LENGTHS) {
                for (long rows : ROWS) {
                    samples.add(sample(scratch, free, rows, length + extra));
                }
            }
            remote.export(file, names, samples, free);
        }
    }

    private RemoteTrainer.Sample sample(NDManager scratch, int[] free, long rows, long length) {
        NDList inputs = new NDList();
        for (NDArray array : example) {
            int axis = free[inputs.size()];
            Shape shape = Shape.update(array.getShape(), 0, rows);
            NDArray input =
                    scratch.zeros(
                            axis == 0 ? shape : Shape.update(shape, axis, length),
                            array.getDataType());
            input.setName(array.getName());
            inputs.add(input);
        }
        try (Recording recording = Recording.open(Recording.Purpose.LOOKING, devices)) {
            // Else closing would compute its results, and with shards on all the ranks.
            recording.markRows(inputs);
            NDList outputs = recording.unseen(() -> forward.apply(new NDList(inputs)));
            Executor.Request graph = recording.describe(inputs, outputs);
            // The recording's own arrays go when it closes.
            List<Payload> arrays =
                    graph.payloads().stream()
                            .map(payload -> Copies.of(payload, scratch).payload())
                            .toList();
            return new RemoteTrainer.Sample(
                    graph.graph().text(), graph.scalars(), arrays, List.of(rows, length));
        }
    }
}
