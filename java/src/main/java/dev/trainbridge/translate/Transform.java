package dev.trainbridge.translate;

import dev.trainbridge.ndarray.NDArray;

/** One step in preparing a record's array. */
public interface Transform {
    NDArray transform(NDArray array);
}
