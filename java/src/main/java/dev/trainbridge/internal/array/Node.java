package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.Map;

/**
 * One step of a trace.
 *
 * @param operation an entry in the engines' table, or "input", "parameter", "constant" or "scalar"
 * @param operands earlier nodes, by position
 */
public record Node(
        String operation, int[] operands, Map<String, ?> attributes, Shape shape, DataType type) {}
