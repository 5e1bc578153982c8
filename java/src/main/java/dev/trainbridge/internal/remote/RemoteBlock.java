package dev.trainbridge.internal.remote;

import dev.trainbridge.internal.Json;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.internal.bridge.Buffers;
import dev.trainbridge.internal.bridge.Payload;
import dev.trainbridge.internal.bridge.Reply;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;
import java.util.stream.LongStream;

/**
 * A model that Python has made.
 *
 * @param layers names the kinds of stock layer in it
 * @param digest of the tensors that it holds besides its weights
 */
public record RemoteBlock(
        long handle, String engine, String layers, long digest, List<Weight> weights) {
    /** Where a model comes from. */
    public enum Kind {
        FACTORY,
        SCRIPT,
        PRETRAINED
    }

    /**
     * All that is needed to make the same model again.
     *
     * @param likely the engine whose model it is likely to be
     */
    public record Recipe(
            Kind kind, String source, Map<String, ?> arguments, long seed, String likely) {}

    /**
     * One of a model's tensors.
     *
     * @param role "trainable", "frozen" or "statistic"
     * @param mark a checksum if it may stay in Python, and else 0
     */
    public record Weight(String name, String role, long mark) {
        public boolean isTrainable() {
            return role.equals("trainable");
        }

        public boolean isStatistic() {
            return role.equals("statistic");
        }

        /** Tells whether it is frozen for good, and Java never sees it. */
        public boolean isHidden() {
            return mark != 0 && !isTrainable();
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

    /** What a call has given, and whether any inputs of the same shapes would give the like. */
    public record Outputs(List<Layout> layouts, boolean repeat) {
        /** Reads the text that comes back among a run's arrays. */
        public static Outputs read(Payload text) {
            ByteBuffer bytes = Buffers.view(text.buffer(), (int) text.shape().size());
            List<?> parts = (List<?>) Json.read(StandardCharsets.UTF_8.decode(bytes).toString());
            Buffers.release(text.buffer());
            return new Outputs(layoutsIn(parts.get(0)), (Boolean) parts.get(1));
        }
    }

    public static RemoteBlock make(Recipe recipe) {
        if (recipe.kind == Kind.PRETRAINED) {
            Bridge.offerExtra("huggingface", "transformers", "peft");
        }
        Map<String, ?> request =
                Map.of(
                        "kind", recipe.kind.name(),
                        "source", recipe.source,
                        "arguments", recipe.arguments,
                        "seed", recipe.seed,
                        "likely", recipe.likely);
        Reply made = Bridge.open("block", request, List.of());
        Bridge.pythonOf(made.number("handle")).hold();
        return new RemoteBlock(
                made.number("handle"),
                made.text("engine"),
                made.text("layers"),
                made.number("digest"),
                made.list("weights").stream()
                        .map(weight -> (List<?>) weight)
                        .map(w -> new Weight((String) w.get(0), (String) w.get(1), (Long) w.get(2)))
                        .toList());
    }

    /** Returns the values that some weights were made with, or none while any lacks a shape. */
    public List<Payload> firstValues(List<Integer> indices) {
        return Bridge.call("block_weights", Map.of("handle", handle, "indices", indices)).arrays();
    }

    /** Returns what the model gives for such inputs, with this number in every element. */
    public List<Layout> guess(List<Layout> inputs, int fill) {
        List<?> described = inputs.stream().map(RemoteBlock::describe).toList();
        Map<String, ?> request = Map.of("handle", handle, "inputs", described, "fill", fill);
        return layoutsIn(Bridge.call("block_guess", request).value("outputs"));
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

    static List<Layout> layoutsIn(Object outputs) {
        return ((List<?>) outputs)
                .stream()
                        .map(output -> (List<?>) output)
                        .map(
                                output ->
                                        new Layout(
                                                (String) output.get(0),
                                                Bridge.typeOf(output.get(1)),
                                                Bridge.shapeOf(output.get(2))))
                        .toList();
    }

    private static List<?> describe(Layout input) {
        long[] sizes = LongStream.of(input.shape.getShape()).map(Math::abs).toArray();
        return List.of(Bridge.typeName(input.type), sizes);
    }
}
