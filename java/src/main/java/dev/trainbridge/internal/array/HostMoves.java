package dev.trainbridge.internal.array;

import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.nio.ByteBuffer;
import java.util.Map;
import java.util.Set;
import java.util.stream.DoubleStream;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/**
 * Operations that only move or convert elements, done in Java. A data set slices, pads and stacks
 * for every record, and to send its arrays to an engine would cost far more than the copy.
 */
final class HostMoves {
    // A larger broadcast is better left to the engine, where it takes no memory.
    private static final int LARGEST_BROADCAST = 1 << 16;
    private static final Set<String> OPERATIONS =
            Set.of("reshape", "narrow", "transpose", "flip", "broadcast", "concat", "take", "cast");

    private HostMoves() {}

    /** Returns the result, or null if an engine must compute it. */
    static NDArray apply(
            String operation,
            Shape shape,
            DataType type,
            Map<String, ?> attributes,
            Object[] operands) {
        if (Dispatch.isDeferred() || !OPERATIONS.contains(operation)) {
            return null;
        }
        // A take needs a crossing at once in any case, and a data set's later ones then need none.
        boolean fetches =
                operation.equals("take")
                        && HostArray.gpuOf(operands) < 0
                        && Recording.current() == null;
        for (Object operand : operands) {
            if (!fetches && !((HostArray) operand).isOnHost()) {
                return null;
            }
        }
        HostArray x = (HostArray) operands[0];
        if (x.gpu() >= 0 && isBetterOnItsCard(x.node(), Limits.bytes(shape, type))) {
            return null;
        }
        int axis = attributes.get("axis") instanceof Integer given ? given : -1;
        int[] steps = steps(x.getShape(), type);
        return switch (operation) {
            case "reshape" -> Copies.reshaped(x, shape, x.getManager());
            case "narrow" ->
                    strided(
                            x,
                            shape,
                            (int) (long) (Long) attributes.get("start") * steps[axis],
                            steps);
            case "transpose" ->
                    strided(
                            x,
                            shape,
                            0,
                            IntStream.of((int[]) attributes.get("axes"))
                                    .map(from -> steps[from])
                                    .toArray());
            case "flip" -> {
                steps[axis] = -steps[axis];
                yield strided(x, shape, (int) (1 - shape.get(axis)) * steps[axis], steps);
            }
            case "broadcast" ->
                    shape.size() > LARGEST_BROADCAST ? null : broadcast(x, shape, steps);
            case "concat" -> concat(operands, shape, axis);
            case "take" -> take(x, (HostArray) operands[1], shape, axis, steps[axis]);
            default -> cast(x, type);
        };
    }

    /** A data set goes to its card once, when it is used again, and its batches are made there. */
    private static boolean isBetterOnItsCard(Node source, double resultBytes) {
        if (resultBytes <= Node.SMALL_BYTES) {
            return false;
        }
        boolean isUsedAgain = source.uses > 0;
        source.uses = 1;
        return isUsedAgain || source.isResident() || source.canStayOnCard();
    }

    /** Returns the bytes from one position to the next, on each axis. */
    private static int[] steps(Shape shape, DataType type) {
        int[] steps = new int[shape.dimension()];
        int step = type.getNumOfBytes();
        for (int axis = steps.length - 1; axis >= 0; axis--) {
            steps[axis] = step;
            step *= (int) shape.get(axis);
        }
        return steps;
    }

    private static NDArray broadcast(HostArray x, Shape shape, int[] own) {
        int[] steps = new int[shape.dimension()];
        for (int axis = 0; axis < own.length; axis++) {
            steps[steps.length - own.length + axis] = x.size(axis) == 1 ? 0 : own[axis];
        }
        return strided(x, shape, 0, steps);
    }

    private static NDArray strided(HostArray x, Shape shape, int start, int[] steps) {
        int outer = steps.length;
        int run = x.getDataType().getNumOfBytes();
        while (outer > 0 && steps[outer - 1] == run) {
            run *= (int) shape.get(--outer);
        }
        ByteBuffer source = x.bytes();
        HostArray result = HostArray.allocate(x.getManager(), shape, x.getDataType());
        ByteBuffer target = result.bytes();
        long[] sizes = shape.getShape();
        int[] position = new int[outer];
        for (int from = start; target.hasRemaining(); ) {
            append(target, source, from, run);
            for (int axis = outer - 1; axis >= 0; axis--) {
                from += steps[axis];
                if (++position[axis] < sizes[axis]) {
                    break;
                }
                from -= steps[axis] * position[axis];
                position[axis] = 0;
            }
        }
        return result;
    }

    private static NDArray concat(Object[] parts, Shape shape, int axis) {
        ByteBuffer[] sources =
                Stream.of(parts).map(part -> ((HostArray) part).bytes()).toArray(ByteBuffer[]::new);
        HostArray first = (HostArray) parts[0];
        HostArray result = HostArray.allocate(first.getManager(), shape, first.getDataType());
        ByteBuffer target = result.bytes();
        int lines = (int) shape.slice(0, axis).size();
        for (int line = 0; line < lines; line++) {
            for (ByteBuffer source : sources) {
                int run = source.limit() / lines;
                append(target, source, line * run, run);
            }
        }
        return result;
    }

    /** Leaves bad positions to the engine's check, which words the error. */
    private static NDArray take(HostArray x, HostArray positions, Shape shape, int axis, int run) {
        long size = x.size(axis);
        double[] picked = Values.doubles(positions);
        if (!DoubleStream.of(picked).allMatch(at -> at >= 0 && at < size && at == (int) at)) {
            return null;
        }
        ByteBuffer source = x.bytes();
        HostArray result = HostArray.allocate(x.getManager(), shape, x.getDataType());
        ByteBuffer target = result.bytes();
        for (int line = 0; target.hasRemaining(); line += (int) size * run) {
            for (double at : picked) {
                append(target, source, line + (int) at * run, run);
            }
        }
        return result;
    }

    private static NDArray cast(HostArray x, DataType type) {
        ByteBuffer source = x.bytes();
        boolean wraps = x.getDataType() == DataType.INT64 && type.isInteger();
        return Creation.computed(
                x.getManager(),
                x.getShape(),
                type,
                wraps ? i -> (int) source.getLong(8 * i) : Values.reader(source, x.getDataType()));
    }

    private static void append(ByteBuffer target, ByteBuffer source, int from, int bytes) {
        switch (bytes) {
            case 1 -> target.put(source.get(from));
            case 4 -> target.putInt(source.getInt(from));
            case 8 -> target.putLong(source.getLong(from));
            default ->
                    target.put(target.position(), source, from, bytes)
                            .position(target.position() + bytes);
        }
    }
}
