package dev.trainbridge.djl;

import ai.djl.Device;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.Shape;
import dev.trainbridge.djl.array.DjlManager;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Recording;
import java.util.function.Consumer;
import java.util.function.Supplier;
import java.util.stream.Stream;

/** Carries values between DJL's types and ours. */
final class Across {
    private Across() {}

    static HostArray ours(NDArray array) {
        return HostArray.of(DjlManager.unwrap(array));
    }

    static dev.trainbridge.ndarray.NDList ours(NDList arrays) {
        dev.trainbridge.ndarray.NDList list = new dev.trainbridge.ndarray.NDList();
        arrays.forEach(array -> list.add(ours(array)));
        return list;
    }

    static dev.trainbridge.ndarray.types.Shape[] ours(Shape[] shapes) {
        return Stream.of(shapes)
                .map(shape -> new dev.trainbridge.ndarray.types.Shape(shape.getShape()))
                .toArray(dev.trainbridge.ndarray.types.Shape[]::new);
    }

    static NDList djls(dev.trainbridge.ndarray.NDList arrays, NDManager manager, Device device) {
        NDList list = new NDList(arrays.size());
        arrays.forEach(array -> list.add(((DjlManager) manager).wrap(array, device)));
        return list;
    }

    static Shape[] djls(dev.trainbridge.ndarray.types.Shape[] shapes) {
        return Stream.of(shapes).map(shape -> new Shape(shape.getShape())).toArray(Shape[]::new);
    }

    /** Has a runner of ours call one of DJL's blocks, and returns the block's own outputs. */
    static NDList pass(
            NDList data,
            Supplier<NDList> block,
            Consumer<Supplier<dev.trainbridge.ndarray.NDList>> runner) {
        NDList[] outputs = new NDList[1];
        Supplier<dev.trainbridge.ndarray.NDList> forward =
                () -> {
                    outputs[0] = onDeviceOf(data, block.get());
                    return ours(outputs[0]);
                };
        runner.accept(() -> Recording.insideBlock(forward));
        return outputs[0];
    }

    /**
     * DJL pairs outputs with labels by their device, and one that is made from a weight has the
     * model's.
     */
    private static NDList onDeviceOf(NDList data, NDList outputs) {
        if (data.isEmpty()) {
            return outputs;
        }
        Device device = data.head().getDevice();
        if (outputs.stream().allMatch(output -> output.getDevice().equals(device))) {
            return outputs;
        }
        return new NDList(outputs.stream().map(output -> output.toDevice(device, false)).toList());
    }
}
