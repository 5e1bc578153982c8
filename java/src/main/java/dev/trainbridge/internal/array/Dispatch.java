package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.Map;
import java.util.function.Supplier;

/** Sends an operation to the engines' table: through this thread's recording, or its backlog. */
public final class Dispatch {
    private Dispatch() {}

    /** Applies an operation whose result's shape and type the caller has worked out and checked. */
    public static NDArray apply(
            String operation,
            Shape shape,
            DataType type,
            Map<String, ?> attributes,
            Object... operands) {
        NDManager manager = ((NDArray) operands[0]).getManager();
        if (shape.size() == 0) {
            return HostArray.allocate(manager, shape, type);
        }
        int gpu = HostArray.gpuOf(operands);
        NDArray moved = HostMoves.apply(operation, shape, type, attributes, operands);
        if (moved != null) {
            HostArray.of(moved).placeOn(gpu);
            return moved;
        }
        Recording recording = Recording.current();
        if (recording != null) {
            return recording.record(manager, operation, shape, type, attributes, operands);
        }
        Node node = new Node(operation, attributes, shape, type);
        if (node.isRandom() || Boolean.TRUE.equals(attributes.get("training"))) {
            // Noise is drawn in the order of the calls, and statistics are written back.
            return atOnce(() -> new NDList(apply(operation, shape, type, attributes, operands)))
                    .head();
        }
        node.gpu = gpu;
        Backlog backlog = Backlog.own();
        return backlog.together(() -> new NDList(backlog.add(manager, node, operands))).head();
    }

    /** Applies several operations, of whose arrays only the results can be used afterwards. */
    public static NDList together(Supplier<NDList> operations) {
        return Recording.current() == null ? Backlog.own().together(operations) : operations.get();
    }

    /** Applies operations that need a recording: in this thread's, or else at once. */
    public static NDList recorded(Supplier<NDList> operations) {
        return Recording.current() == null ? atOnce(operations) : operations.get();
    }

    /** Tells whether operations are being recorded for later, as in a block or a collector. */
    public static boolean isDeferred() {
        Recording recording = Recording.current();
        return recording != null && recording.purpose != Recording.Purpose.BRIEF;
    }

    /** Applies operations now, even inside a recording. Their results have no gradients. */
    public static NDList atOnce(Supplier<NDList> operations) {
        try (Recording recording = Recording.open(Recording.Purpose.BRIEF, null)) {
            NDList results = operations.get();
            recording.finish(results);
            return results;
        }
    }

    /** Returns what an array was computed from, if that was by this operation in this recording. */
    public static NDArray sourceOf(NDArray array, String operation, int operand) {
        Node node = HostArray.of(array).node();
        boolean ours = node.recording != null && node.recording == Recording.current() && !node.ran;
        if (!ours
                || !node.operation.equals(operation)
                || node.operands[operand].variable != null
                || node.operands[operand].scalar != null) {
            return null;
        }
        node.used = true;
        return new HostArray(array.getManager(), node.operands[operand]);
    }
}
