package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;

/** Sends an operation to the engines' table: through the current trace, or else at once. */
public final class Dispatch {
    private Dispatch() {}

    /** Applies an operation whose result's shape and type the caller has worked out and checked. */
    public static NDArray apply(
            String operation,
            Shape shape,
            DataType type,
            Map<String, ?> attributes,
            Object... operands) {
        if (Stream.of(operands).anyMatch(Trace::records)) {
            Trace trace = Trace.current();
            if (trace == null) {
                Stream.of(operands)
                        .filter(Trace::records)
                        .forEach(stray -> ((TracedArray) stray).nodeIn(null));
            }
            return trace.record(operation, shape, type, attributes, operands);
        }
        NDManager manager = ((NDArray) operands[0]).getManager();
        if (shape.size() == 0) {
            return HostArray.allocate(manager, shape, type);
        }
        List<Payload> inputs = new ArrayList<>();
        Map<String, ?> graph;
        try (Trace trace = Trace.begin(manager.getEngine().newBaseManager(), List.of())) {
            Object[] symbols = operands.clone();
            for (int i = 0; i < operands.length; i++) {
                if (operands[i] instanceof HostArray array) {
                    inputs.add(array.payload());
                    symbols[i] = trace.input(array.getShape(), array.getDataType());
                }
            }
            graph =
                    trace.describe(
                            List.of(
                                    trace.nodeOf(
                                            trace.record(
                                                    operation, shape, type, attributes, symbols))));
        }
        Map<String, ?> request =
                Map.of("engine", manager.getEngine().getEngineName(), "graph", graph);
        return HostArray.adopt(manager, Bridge.call("compute", request, inputs).arrays().get(0));
    }
}
