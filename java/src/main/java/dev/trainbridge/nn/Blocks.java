package dev.trainbridge.nn;

import dev.trainbridge.ndarray.NDArray;

/** Blocks that only rearrange their input. */
public final class Blocks {
    private Blocks() {}

    /** Flattens each row. */
    public static NDArray batchFlatten(NDArray array) {
        return array.reshape(array.size(0), array.getShape().slice(1).size());
    }

    /** Reshapes into rows of this size. */
    public static NDArray batchFlatten(NDArray array, long size) {
        return array.reshape(-1, size);
    }

    public static Block batchFlattenBlock() {
        return LambdaBlock.singleton(Blocks::batchFlatten, "batchFlatten");
    }

    public static Block batchFlattenBlock(long size) {
        return LambdaBlock.singleton(array -> batchFlatten(array, size), "batchFlatten");
    }

    public static Block identityBlock() {
        return new LambdaBlock(inputs -> inputs, "identity");
    }
}
