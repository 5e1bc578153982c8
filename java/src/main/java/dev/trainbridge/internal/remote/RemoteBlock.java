package dev.trainbridge.internal.remote;

import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.bridge.Reply;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.stream.LongStream;

/**
 * A PyTorch module or a Gluon block that a Python factory has made.
 *
 * @param layers names the kinds of stock layer in it
 */
public record RemoteBlock(long handle, String layers, List<Weight> weights) {
    /** The role is "trainable", "frozen" or "statistic". */
    public record Weight(String name, String role) {
        public boolean isTrainable() {
            return role.equals("trainable");
        }

        public boolean isStatistic() {
            return role.equals("statistic");
        }

        /** Returns the name of the type that DJL would give such a parameter. */
        public String type() {
            if (isStatistic()) {
                return name.endsWith("var") ? "RUNNING_VAR" : "RUNNING_MEAN";
            }
            return name.endsWith("bias") ? "BIAS" : "WEIGHT";
        }
    }

    /** An array without its values. The name may be null. */
    public record Layout(String name, DataType type, Shape shape) {}

    /** Calls "module:function". */
    public static RemoteBlock make(String factory, Map<String, ?> arguments) {
        Reply made =
                Bridge.open("block", Map.of("factory", factory, "arguments", arguments), List.of());
        Bridge.pythonOf(made.number("handle")).hold();
        return new RemoteBlock(
                made.number("handle"),
                made.text("layers"),
                made.list("weights").stream()
                        .map(weight -> (List<?>) weight)
                        .map(weight -> new Weight((String) weight.get(0), (String) weight.get(1)))
                        .toList());
    }

    /** Returns the values that the factory gave the weights, or none while any lacks a shape. */
    public List<Payload> firstValues() {
        return Bridge.call("block_weights", Map.of("handle", handle)).arrays();
    }

    /** Returns what the model gives for such inputs. Unless null, the engine must be its own. */
    public List<Layout> outputs(String engine, List<Layout> inputs, boolean training) {
        Map<String, Object> request = new HashMap<>(Map.of("handle", handle, "training", training));
        request.put("engine", engine);
        request.put("inputs", inputs.stream().map(RemoteBlock::describe).toList());
        return Bridge.call("block_outputs", request).list("outputs").stream()
                .map(output -> (List<?>) output)
                .map(
                        output ->
                                new Layout(
                                        (String) output.get(0),
                                        Bridge.typeOf(output.get(1)),
                                        Bridge.shapeOf(output.get(2))))
                .toList();
    }

    /** Lets Python drop the model. */
    public void forget() {
        try {
            Bridge.release(handle);
        } finally {
            Bridge.pythonOf(handle).release();
        }
    }

    public boolean isAlive() {
        return Bridge.isAlive(handle);
    }

    private static Map<String, ?> describe(Layout input) {
        return Map.of(
                "name",
                Objects.toString(input.name, ""),
                "dtype",
                Bridge.typeName(input.type),
                "shape",
                LongStream.of(input.shape.getShape()).map(Math::abs).toArray());
    }
}
