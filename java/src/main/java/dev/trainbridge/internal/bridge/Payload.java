package dev.trainbridge.internal.bridge;

import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.ByteBuffer;

/** An array as it crosses the bridge. */
public record Payload(ByteBuffer buffer, Shape shape, DataType type) {}
