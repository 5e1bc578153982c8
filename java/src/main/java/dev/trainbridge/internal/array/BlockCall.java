package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.remote.RemoteBlock.Layout;
import dev.trainbridge.internal.remote.RemoteBlock.Outputs;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;

/**
 * One call of a Python block in a recording. Java cannot work out its outputs, so unless they are
 * known the call is made at once. Where a gradient may follow, or a trainer's devices make it, that
 * is a <em>look</em>, which gives only their shapes.
 */
public final class BlockCall {
    private static final int CALL_BITS = 24; // Of a ticket. The others are the recording's number.

    final Node node;
    final List<Node> outputs = new ArrayList<>();

    private List<Layout> layouts;
    private Node ticket;

    /** What Python has answered, and where any outputs that it has not sent have stayed. */
    record Answer(List<Payload> arrays, Computation.Stay stay) {}

    private BlockCall(Node node) {
        this.node = node;
    }

    /**
     * Adds a call to this thread's recording, and returns its outputs.
     *
     * @param known the outputs, or null
     * @param lasting is told of outputs that any inputs of these shapes would give
     */
    public static NDList record(
            NDManager manager,
            Map<String, ?> attributes,
            Object[] operands,
            List<Layout> known,
            Consumer<List<Layout>> lasting) {
        Recording recording = Recording.current();
        NDArray array =
                recording.record(
                        manager, "call", new Shape(), DataType.FLOAT32, attributes, operands);
        synchronized (recording) {
            Node node = HostArray.of(array).node();
            if (node.call != null) { // It repeats one of an earlier recording.
                return outputsOf(array, node.call.layouts);
            }
            node.call = new BlockCall(node);
            return known == null ? node.call.make(array, lasting) : node.call.declare(array, known);
        }
    }

    /**
     * Returns the number under which Python remembers the call's random draws and state, or null if
     * no later run can be needed, for a gradient or to move its statistics.
     */
    Node ticket(boolean inBackward, boolean moves) {
        if (!node.ran) {
            boolean isOnlyRun = !node.needsGradient || inBackward && node.recording.isInBatch();
            isOnlyRun &= moves || !node.recording.variables.unmoved.contains(node);
            long number = (Recording.currentNumber() << CALL_BITS) + node.serial;
            ticket = isOnlyRun ? null : Node.scalar(number, DataType.INT64);
        }
        return ticket;
    }

    private NDList make(NDArray array, Consumer<List<Layout>> lasting) {
        Answer answer;
        try {
            answer = new Flush(node.recording, null).call(node);
        } catch (RuntimeException e) {
            // Whatever else the recording runs must not meet the same error.
            node.recording.variables.readers.remove(node);
            node.recording.variables.unmoved.remove(node);
            throw e;
        }
        Iterator<Payload> arrays = answer.arrays.iterator();
        Outputs found = Outputs.read(arrays.next());
        if (found.repeat()) {
            lasting.accept(found.layouts());
        }
        NDList results = declare(array, found.layouts());
        for (int i = 0; node.ran && i < outputs.size(); i++) {
            Node output = outputs.get(i);
            output.ran = true;
            if (output.isSmall()) {
                output.fill(arrays.next().buffer());
            } else {
                answer.stay.attach(output, i);
            }
        }
        return results;
    }

    private NDList declare(NDArray array, List<Layout> found) {
        layouts = found;
        NDList results = outputsOf(array, found);
        results.forEach(result -> outputs.add(HostArray.of(result).node()));
        return results;
    }

    private static NDList outputsOf(NDArray call, List<Layout> layouts) {
        Recording recording = Recording.current();
        NDList results = new NDList();
        for (Layout output : layouts) {
            Map<String, ?> place = Map.of("index", results.size(), "outputs", layouts.size());
            NDArray result =
                    recording.record(
                            call.getManager(),
                            "output",
                            output.shape(),
                            output.type(),
                            place,
                            call);
            result.setName(output.name());
            results.add(result);
        }
        return results;
    }
}
