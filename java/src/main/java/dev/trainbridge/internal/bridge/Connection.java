package dev.trainbridge.internal.bridge;

import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.Json;
import java.io.Closeable;
import java.io.EOFException;
import java.io.IOException;
import java.io.StreamCorruptedException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.nio.channels.SocketChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.stream.Stream;

/**
 * One socket to Python, for one call at a time. A request's arrays go through shared memory where
 * they fit, and else through the socket. Python's wire.py describes the frames.
 */
final class Connection implements Closeable {
    private static final int MARK = 0x31524254;
    private static final int START_BYTES = 16;
    private static final int PLACE_BYTES = 16;
    private static final int MOST_TEXT_BYTES = 64 << 20;
    private static final int MOST_ARRAYS = 1 << 16;
    private static final int ALIGNMENT = 64;
    private static final long SMALLEST_AREA = 1 << 20;
    private static final long LARGEST_AREA = 256 << 20;

    private static final long AWAKE_NANOSECONDS = 1_000_000;
    private static final boolean HAS_A_SPARE_CORE = Runtime.getRuntime().availableProcessors() > 1;

    private final SocketChannel channel;
    private final ByteBuffer incoming = ByteBuffer.allocateDirect(1 << 16).limit(0);
    private final AtomicBoolean mayShareMemory;
    private ByteBuffer area = ByteBuffer.allocate(0);
    private String quickOperation; // That of the last call, if it was quick.

    /** All of a child's connections have one {@code mayShareMemory}, so a refusal is heard once. */
    Connection(SocketChannel channel, AtomicBoolean mayShareMemory) {
        this.channel = channel;
        this.mayShareMemory = mayShareMemory;
    }

    /** It is alone if no other call is under way. */
    Message call(Message request, boolean isAlone) throws IOException {
        long needed =
                Stream.of(request.buffers()).mapToLong(buffer -> aligned(buffer.capacity())).sum();
        if (needed > area.capacity() && needed <= LARGEST_AREA && mayShareMemory.get()) {
            growArea(Math.max(SMALLEST_AREA, 2 * Long.highestOneBit(needed - 1)));
        }
        send(request);
        if (isAlone && HAS_A_SPARE_CORE && request.operation().equals(quickOperation)) {
            stayAwake();
        }
        Message reply = receive();
        quickOperation = reply.operation().equals("quick") ? request.operation() : null;
        return reply;
    }

    @Override
    public void close() {
        try {
            channel.close();
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }

    /** Watches for the reply for a moment. To wake a core takes longer than a small graph. */
    private void stayAwake() throws IOException {
        long deadline = System.nanoTime() + AWAKE_NANOSECONDS;
        channel.configureBlocking(false);
        incoming.clear();
        while (channel.read(incoming) == 0 && System.nanoTime() < deadline) {
            Thread.yield();
        }
        incoming.flip();
        channel.configureBlocking(true);
    }

    private void growArea(long size) throws IOException {
        area = ByteBuffer.allocate(0);
        send(new Message("area", Long.toString(size), new ByteBuffer[0]));
        if (Json.read(receive().header()) instanceof String path) {
            try (FileChannel file =
                    FileChannel.open(
                            Path.of(path), StandardOpenOption.READ, StandardOpenOption.WRITE)) {
                // A Python in another PID namespace has named some other process's file.
                if (file.size() == size
                        && Files.readSymbolicLink(Path.of(path))
                                .toString()
                                .startsWith("/memfd:trainbridge")) {
                    area = file.map(FileChannel.MapMode.READ_WRITE, 0, size);
                }
            } catch (IOException notReachable) {
                area = ByteBuffer.allocate(0);
            }
        }
        if (area.capacity() == 0) {
            mayShareMemory.set(false);
        }
    }

    private void send(Message message) throws IOException {
        byte[] operation = message.operation().getBytes(StandardCharsets.UTF_8);
        byte[] header = message.header().getBytes(StandardCharsets.UTF_8);
        ByteBuffer[] arrays = message.buffers();
        if (operation.length + header.length > MOST_TEXT_BYTES || arrays.length > MOST_ARRAYS) {
            throw new EngineException(
                    "A request of "
                            + header.length
                            + " header bytes and "
                            + arrays.length
                            + " arrays is over the limits of "
                            + MOST_TEXT_BYTES
                            + " and "
                            + MOST_ARRAYS
                            + ". Use a smaller graph, or run under trainbridge java.");
        }
        ByteBuffer frame =
                ByteBuffer.allocate(
                                START_BYTES
                                        + PLACE_BYTES * arrays.length
                                        + operation.length
                                        + header.length)
                        .order(ByteOrder.LITTLE_ENDIAN);
        frame.putInt(MARK).putInt(operation.length).putInt(header.length).putInt(arrays.length);
        List<ByteBuffer> parts = new ArrayList<>(List.of(frame));
        long free = 0;
        for (ByteBuffer array : arrays) {
            boolean fits = free + array.capacity() <= area.capacity();
            frame.putLong(fits ? free : -1).putLong(array.capacity());
            if (fits) {
                area.put((int) free, array, 0, array.capacity());
                free += aligned(array.capacity());
            } else {
                parts.add(array.duplicate().clear());
            }
        }
        frame.put(operation).put(header).flip();
        for (ByteBuffer part : parts) {
            while (part.hasRemaining()) {
                channel.write(part);
            }
        }
    }

    private Message receive() throws IOException {
        ByteBuffer start = read(START_BYTES);
        boolean marked = start.getInt() == MARK;
        long operationBytes = Integer.toUnsignedLong(start.getInt());
        long headerBytes = Integer.toUnsignedLong(start.getInt());
        long count = Integer.toUnsignedLong(start.getInt());
        require(marked && operationBytes + headerBytes <= MOST_TEXT_BYTES && count <= MOST_ARRAYS);
        ByteBuffer places = read(PLACE_BYTES * (int) count);
        String operation = new String(read((int) operationBytes).array(), StandardCharsets.UTF_8);
        String header = new String(read((int) headerBytes).array(), StandardCharsets.UTF_8);
        ByteBuffer[] arrays = new ByteBuffer[(int) count];
        for (int i = 0; i < arrays.length; i++) {
            long offset = places.getLong();
            long size = places.getLong();
            require(offset == -1 && size >= 0);
            arrays[i] = Buffers.acquire(size);
            fill(Buffers.view(arrays[i], (int) size));
        }
        return new Message(operation, header, arrays);
    }

    private ByteBuffer read(int bytes) throws IOException {
        return fill(ByteBuffer.allocate(bytes)).flip().order(ByteOrder.LITTLE_ENDIAN);
    }

    /** Reads ahead, so that a small reply costs one system call. */
    private ByteBuffer fill(ByteBuffer target) throws IOException {
        while (target.hasRemaining()) {
            if (incoming.hasRemaining()) {
                int count = Math.min(incoming.remaining(), target.remaining());
                target.put(incoming.slice(incoming.position(), count));
                incoming.position(incoming.position() + count);
            } else if (target.isDirect()) {
                requireMore(channel.read(target));
            } else {
                requireMore(channel.read(incoming.clear()));
                incoming.flip();
            }
        }
        return target;
    }

    private static long aligned(long bytes) {
        return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }

    private static void requireMore(int read) throws EOFException {
        if (read < 0) {
            throw new EOFException("the connection ended");
        }
    }

    private static void require(boolean sound) throws StreamCorruptedException {
        if (!sound) {
            throw new StreamCorruptedException("its reply is malformed");
        }
    }
}
