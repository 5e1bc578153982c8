package dev.trainbridge.internal.session;

import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.remote.RemoteBlock;
import dev.trainbridge.internal.remote.RemoteBlock.Layout;
import dev.trainbridge.internal.remote.RemotePretrained;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.function.BooleanSupplier;

/** A Hugging Face model. Where it is given null for a weight, it takes the one in Python. */
public final class PretrainedFunction extends PythonFunction {
    private final String task;
    private volatile BooleanSupplier isSharded = () -> false;

    /** Without a task, it is the one that the model was saved for. */
    public PretrainedFunction(String source, String task, Map<String, ?> options) {
        super(RemoteBlock.Kind.PRETRAINED, source, arguments(task, options));
        this.task = pretrained().task();
    }

    public String task() {
        return task;
    }

    /**
     * Returns a {@link Network#sharding}. While its trainer is in use, no GPU takes the whole
     * model.
     *
     * @param places the index here of each of the network's weights
     */
    public Map<String, ?> sharding(List<Integer> places, BooleanSupplier isInUse) {
        isSharded = isInUse;
        return Map.of("block", remote().handle(), "places", places);
    }

    /** Writes a folder, unless this is a rank other than the first. */
    public void save(Path folder, List<HostArray> values) {
        if (!Ranks.isFollower()) {
            pretrained()
                    .save(
                            folder,
                            indicesOf(values),
                            values.stream()
                                    .filter(Objects::nonNull)
                                    .map(HostArray::payload)
                                    .toList());
        }
    }

    /** Returns the text that follows a prompt. It is computed on this GPU, or with -1 the CPU. */
    public String generate(
            NDManager owner,
            int gpu,
            List<HostArray> values,
            String prompt,
            Map<String, ?> options) {
        long[] ids = pretrained().encode(prompt);
        Map<String, ?> request =
                Map.of("options", new HashMap<>(options), "seed", Randomness.stream().nextInt());
        try (NDManager scratch = owner.newSubManager()) {
            NDArray input = scratch.create(ids, new Shape(1, ids.length));
            HostArray.of(input).placeOn(gpu);
            Map<String, ?> how = Map.of("training", false, "moves", false, "generate", request);
            NDList found = Dispatch.atOnce(() -> call(new NDList(input), values, how));
            return pretrained().decode(ids, found.head().toLongArray());
        }
    }

    @Override
    List<Layout> foresee(List<String> names, List<Layout> inputs) {
        return pretrained().foresee(names, inputs);
    }

    @Override
    boolean isSharded() {
        return isSharded.getAsBoolean();
    }

    private RemotePretrained pretrained() {
        return new RemotePretrained(remote().handle());
    }

    private static Map<String, ?> arguments(String task, Map<String, ?> options) {
        Map<String, Object> arguments = new HashMap<>(Map.of("options", new HashMap<>(options)));
        arguments.put("task", task);
        return arguments;
    }
}
