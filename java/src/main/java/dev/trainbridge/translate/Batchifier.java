package dev.trainbridge.translate;

import dev.trainbridge.ndarray.NDList;

/**
 * Joins records into a batch, and parts them again. A trainer cuts a batch along its first axis.
 */
public interface Batchifier {
    Batchifier STACK = new StackBatchifier();

    NDList batchify(NDList[] inputs);

    NDList[] unbatchify(NDList inputs);
}
