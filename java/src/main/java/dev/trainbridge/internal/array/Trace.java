package dev.trainbridge.internal.array;

import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Function;
import java.util.stream.LongStream;
import java.util.stream.Stream;

/** Records what one thread does with arrays, from when it is made until it is closed. */
public final class Trace implements AutoCloseable {
    private static final ThreadLocal<Trace> CURRENT = new ThreadLocal<>();

    private final Trace outer = CURRENT.get();
    private final NDManager manager;
    private final List<Node> nodes = new ArrayList<>();
    private final List<Payload> constants = new ArrayList<>();
    private final Map<NDArray, Integer> bound = new IdentityHashMap<>();
    private int inputs;

    private Trace(NDManager parent) {
        manager = parent.newSubManager();
    }

    /** Starts a trace, in which any use of these weights is recorded as a use of a parameter. */
    public static Trace begin(NDManager parent, List<? extends NDArray> weights) {
        Trace trace = new Trace(parent);
        for (int i = 0; i < weights.size(); i++) {
            NDArray weight = weights.get(i);
            trace.bound.put(
                    weight,
                    trace.add(
                            "parameter",
                            Map.of("index", i),
                            weight.getShape(),
                            weight.getDataType()));
        }
        CURRENT.set(trace);
        return trace;
    }

    /** Returns the shapes that a function gives. A size that is not known is taken for 1. */
    public static Shape[] outputShapes(Shape[] inputShapes, Function<NDList, NDList> function) {
        try (Trace trace = begin(NDManager.newBaseManager(), List.of())) {
            return function.apply(trace.inputsOf(inputShapes)).getShapes();
        }
    }

    /** Returns this thread's trace, or null. */
    public static Trace current() {
        return CURRENT.get();
    }

    /** Tells whether this operand stands for values that differ from batch to batch. */
    public static boolean records(Object operand) {
        Trace trace = CURRENT.get();
        return operand instanceof TracedArray || trace != null && trace.bound.containsKey(operand);
    }

    /** Adds the graph's next input. */
    public NDArray input(Shape shape, DataType type) {
        return new TracedArray(
                this, add("input", Map.of("index", inputs++), shape, type), shape, type);
    }

    /** Adds an input with an array's type and name. */
    public NDArray inputLike(NDArray array, Shape shape) {
        NDArray input = input(shape, array.getDataType());
        input.setName(array.getName());
        return input;
    }

    /** Adds real inputs of these shapes, taking an unknown size for 1. */
    public NDList inputsOf(Shape[] shapes) {
        return new NDList(
                Stream.of(shapes)
                        .map(
                                shape ->
                                        input(
                                                new Shape(
                                                        LongStream.of(shape.getShape())
                                                                .map(Math::abs)
                                                                .toArray()),
                                                DataType.FLOAT32))
                        .toList());
    }

    /** Has an array stand for other values from here on, as an operation in place does. */
    void rebind(NDArray target, NDArray values) {
        NDManager owner = target.getManager();
        while (owner != null && owner != manager) {
            owner = owner.getParentManager();
        }
        if (owner == null) {
            throw new IllegalStateException(
                    "A block or a loss changes an array that it did not make, such as a weight or a"
                            + " field. That would happen only once, since they are traced. Use the"
                            + " operations that return new arrays.");
        }
        bound.put(target, nodeOf(values));
    }

    /** Adds an operation on arrays and numbers. */
    public NDArray record(
            String operation,
            Shape shape,
            DataType type,
            Map<String, ?> attributes,
            Object... operands) {
        return new TracedArray(
                this,
                add(
                        operation,
                        attributes,
                        shape,
                        type,
                        Stream.of(operands).mapToInt(this::nodeOf).toArray()),
                shape,
                type);
    }

    /** Returns the position of an array's or a number's node, adding one if it has none. */
    public int nodeOf(Object operand) {
        if (bound.containsKey(operand)) {
            return bound.get(operand);
        }
        if (operand instanceof TracedArray traced) {
            return traced.nodeIn(this);
        }
        if (operand instanceof Number number) {
            return add("scalar", Map.of("value", number), new Shape(), DataType.FLOAT64);
        }
        // Copied, since the block may close its own array before the graph is sent.
        HostArray constant = Copies.duplicate((HostArray) operand, manager);
        constants.add(constant.payload());
        Map<String, Object> attributes = new HashMap<>(Map.of("index", constants.size() - 1));
        if (constant.size() == 1) {
            attributes.put("value", constant.getDouble()); // It may be the number of rows.
        }
        return add("constant", attributes, constant.getShape(), constant.getDataType());
    }

    /** Returns one of the arrays that a traced array was computed from. */
    public NDArray operandOf(NDArray result, int position) {
        int operand = nodes.get(nodeOf(result)).operands()[position];
        return new TracedArray(
                this, operand, nodes.get(operand).shape(), nodes.get(operand).type());
    }

    public List<Node> nodes() {
        return nodes;
    }

    /** Returns the arrays that go with {@link #describe}. They are valid until the trace closes. */
    public List<Payload> constants() {
        return constants;
    }

    /** Returns the graph as Python reads it. */
    public Map<String, ?> describe(List<Integer> outputs) {
        List<?> steps =
                nodes.stream()
                        .map(
                                node ->
                                        List.of(
                                                node.operation(),
                                                node.operands(),
                                                node.attributes(),
                                                node.shape().getShape(),
                                                Bridge.typeName(node.type())))
                        .toList();
        return Map.of("nodes", steps, "outputs", outputs);
    }

    /** Returns the manager of what is made during the trace. */
    public NDManager manager() {
        return manager;
    }

    @Override
    public void close() {
        CURRENT.set(outer);
        manager.close();
    }

    private int add(
            String operation,
            Map<String, ?> attributes,
            Shape shape,
            DataType type,
            int... operands) {
        nodes.add(new Node(operation, operands, attributes, shape, type));
        return nodes.size() - 1;
    }
}
