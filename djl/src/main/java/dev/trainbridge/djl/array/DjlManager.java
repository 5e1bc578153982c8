package dev.trainbridge.djl.array;

import ai.djl.Device;
import ai.djl.engine.Engine;
import ai.djl.engine.EngineException;
import ai.djl.ndarray.BaseNDManager;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.index.NDIndex;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.ndarray.types.SparseFormat;
import ai.djl.util.PairList;
import dev.trainbridge.engine.DeviceException;
import dev.trainbridge.internal.array.Creation;
import dev.trainbridge.internal.array.Manager;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.array.Recording;
import dev.trainbridge.internal.array.ShapeInference;
import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.internal.ops.Fourier;
import dev.trainbridge.internal.ops.Sampling;
import dev.trainbridge.internal.ops.Window;
import dev.trainbridge.internal.remote.Place;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.Charset;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.function.Function;
import java.util.stream.IntStream;
import java.util.stream.LongStream;
import java.util.stream.Stream;

/** DJL's face of one of our managers. Thread-safe. */
public class DjlManager extends BaseNDManager {
    private static final int FEW_ZEROS = 1 << 16;

    private final Manager ours;

    private DjlManager(DjlManager parent, Device device, Manager ours) {
        super(parent, device);
        this.ours = ours;
    }

    /** Returns the root of all managers. It holds nothing, so what is left to it is collected. */
    public static DjlManager system() {
        return Root.INSTANCE;
    }

    /**
     * Returns our array for one of DJL's, which is copied if it is another engine's. Null gives
     * null.
     */
    public static dev.trainbridge.ndarray.NDArray unwrap(NDArray array) {
        return array == null ? null : system().from(array).ours();
    }

    /** Returns our arrays for DJL's. */
    public static dev.trainbridge.ndarray.NDList unwrap(NDList arrays) {
        dev.trainbridge.ndarray.NDList unwrapped =
                new dev.trainbridge.ndarray.NDList(arrays.size());
        arrays.forEach(array -> unwrapped.add(unwrap(array)));
        return unwrapped;
    }

    /** Returns the manager of ours that closes with this one. */
    public Manager ours() {
        return ours;
    }

    /** Takes over one of our arrays. Closing either closes both. */
    public DjlArray wrap(dev.trainbridge.ndarray.NDArray array) {
        return wrap(array, device);
    }

    /** Does the same for an array that may be on another device than this manager's. */
    public DjlArray wrap(dev.trainbridge.ndarray.NDArray array, Device on) {
        return new DjlArray(this, on, array, Types.djls(array.getDataType()));
    }

    /** Returns where a device's arrays are computed, or throws if there is no such device. */
    public Place placeOf(Device on) {
        if (!on.isGpu() && !Device.Type.CPU.equals(on.getDeviceType())) {
            throw new EngineException(
                    "There is no device " + on + ". Use Device.cpu() or Device.gpu(i).");
        }
        try {
            return new Place(ours().getEngine().getEngineName(), on.isGpu() ? on.getDeviceId() : -1)
                    .checked();
        } catch (DeviceException e) {
            throw new EngineException(e.getMessage(), e);
        }
    }

    @Override
    public Engine getEngine() {
        return Engine.getEngine("Trainbridge");
    }

    @Override
    public DjlManager newSubManager(Device device) {
        DjlManager child = new DjlManager(this, device, new Manager(ours().getEngine(), null));
        attachUncappedInternal(child.uid, child);
        return child;
    }

    @Override
    public DjlManager newSubManager() {
        return newSubManager(device);
    }

    @Override
    public void close() {
        super.close();
        ours.close();
    }

    @Override
    public ByteBuffer allocateDirect(int capacity) {
        return ByteBuffer.allocateDirect(capacity).order(ByteOrder.nativeOrder());
    }

    @Override
    public DjlArray from(NDArray array) {
        if (array == null || array instanceof DjlArray) {
            return (DjlArray) array;
        }
        DjlArray copy =
                array.getDataType() == DataType.STRING
                        ? (DjlArray) create(array.toStringArray(), array.getShape())
                        : create(array.toByteBuffer(), array.getShape(), array.getDataType());
        copy.setName(array.getName());
        return copy;
    }

    @Override
    public DjlArray create(Buffer data, Shape shape, DataType dataType) {
        dev.trainbridge.ndarray.types.Shape held =
                dataType == DataType.COMPLEX64 ? Types.ours(shape).add(2) : Types.ours(shape);
        return new DjlArray(this, device, Types.read(ours(), data, held, dataType), dataType);
    }

    @Override
    public NDArray create(String[] data, Charset charset, Shape shape) {
        DjlArray array =
                new DjlArray(
                        this,
                        device,
                        ours().zeros(Creation.requireSize(Types.ours(shape), data.length)),
                        DataType.STRING);
        array.setStrings(data.clone());
        return array;
    }

    @Override
    public NDArray createCSR(Buffer data, long[] indptr, long[] indices, Shape shape) {
        long[] rows =
                IntStream.range(0, indptr.length - 1)
                        .boxed()
                        .flatMapToLong(
                                row -> LongStream.range(indptr[row], indptr[row + 1]).map(i -> row))
                        .toArray();
        return sparse(SparseFormat.CSR, data, new Shape(indices.length), shape, rows, indices);
    }

    @Override
    public NDArray createRowSparse(Buffer data, Shape dataShape, long[] indices, Shape shape) {
        return sparse(SparseFormat.ROW_SPARSE, data, dataShape, shape, indices);
    }

    @Override
    public NDArray createCoo(Buffer data, long[][] indices, Shape shape) {
        return sparse(SparseFormat.COO, data, new Shape(indices[0].length), shape, indices);
    }

    /** Reads a file that {@code NDList.encode} wrote, an .npz or a .safetensors. */
    @Override
    public NDList load(Path path) {
        try {
            return NDList.decode(this, Files.readAllBytes(path));
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }

    @Override
    public NDArray zeros(Shape shape, DataType dataType) {
        if (Recording.isLooking() && shape.size() > FEW_ZEROS) {
            return made(
                    dataType, type -> ShapeInference.zeros(ours(), Types.ours(shape), type));
        }
        return full(shape, 0, dataType);
    }

    @Override
    public NDArray ones(Shape shape, DataType dataType) {
        return full(shape, 1, dataType);
    }

    @Override
    public NDArray full(Shape shape, int value) {
        return wrap(ours().full(Types.ours(shape), value));
    }

    @Override
    public NDArray full(Shape shape, float value, DataType dataType) {
        return made(dataType, type -> ours().full(Types.ours(shape), value, type));
    }

    @Override
    public NDArray arange(int start, int stop, int step, DataType dataType) {
        return made(dataType, type -> ours().arange(start, stop, step, type));
    }

    @Override
    public NDArray arange(float start, float stop, float step, DataType dataType) {
        return made(dataType, type -> ours().arange(start, stop, step, type));
    }

    @Override
    public NDArray eye(int rows, int cols, int k, DataType dataType) {
        return made(
                dataType,
                type ->
                        Creation.computed(
                                ours(),
                                new dev.trainbridge.ndarray.types.Shape(rows, cols),
                                type,
                                i -> i % cols - i / cols == k ? 1 : 0));
    }

    @Override
    public NDArray linspace(float start, float stop, int num, boolean endpoint) {
        return wrap(ours().linspace(start, stop, num, endpoint));
    }

    @Override
    public NDArray randomInteger(long low, long high, Shape shape, DataType dataType) {
        return made(dataType, type -> ours().randomInteger(low, high, Types.ours(shape), type));
    }

    @Override
    public NDArray randomPermutation(long n) {
        int[] order = Randomness.permutation(Math.toIntExact(n), Randomness.stream().nextLong());
        return create(IntStream.of(order).asLongStream().toArray());
    }

    @Override
    public NDArray randomUniform(float low, float high, Shape shape, DataType dataType) {
        return made(dataType, type -> ours().randomUniform(low, high, Types.ours(shape), type));
    }

    @Override
    public NDArray randomNormal(float loc, float scale, Shape shape, DataType dataType) {
        return made(dataType, type -> ours().randomNormal(loc, scale, Types.ours(shape), type));
    }

    @Override
    public NDArray truncatedNormal(float loc, float scale, Shape shape, DataType dataType) {
        return made(
                dataType,
                type -> Sampling.truncatedNormal(ours(), loc, scale, Types.ours(shape), type));
    }

    @Override
    public NDArray randomMultinomial(int n, NDArray pValues) {
        return randomMultinomial(n, pValues, new Shape());
    }

    @Override
    public NDArray randomMultinomial(int n, NDArray pValues, Shape shape) {
        return wrap(Sampling.multinomial(ours(), n, unwrap(pValues), Types.ours(shape)));
    }

    @Override
    public NDArray sampleNormal(NDArray mu, NDArray sigma) {
        return sampleNormal(mu, sigma, new Shape());
    }

    @Override
    public NDArray sampleNormal(NDArray mu, NDArray sigma, Shape shape) {
        dev.trainbridge.ndarray.types.Shape leading = Types.ours(mu.getShape());
        dev.trainbridge.ndarray.types.Shape spread =
                leading.addAll(Window.all(shape.dimension(), 1));
        return wrap(
                Elementwise.fused(
                        () ->
                                ours().randomNormal(leading.addAll(Types.ours(shape)))
                                        .mul(unwrap(sigma).reshape(spread))
                                        .add(unwrap(mu).reshape(spread))
                                        .toType(
                                                dev.trainbridge.ndarray.types.DataType.FLOAT32,
                                                false)
                                        .stopGradient()));
    }

    @Override
    public NDArray samplePoisson(NDArray lam) {
        return samplePoisson(lam, new Shape());
    }

    @Override
    public NDArray samplePoisson(NDArray lam, Shape shape) {
        return wrap(Sampling.poisson(ours(), unwrap(lam), Types.ours(shape)));
    }

    @Override
    public NDArray sampleGamma(NDArray alpha, NDArray beta) {
        return sampleGamma(alpha, beta, new Shape());
    }

    @Override
    public NDArray sampleGamma(NDArray alpha, NDArray beta, Shape shape) {
        return wrap(Sampling.gamma(ours(), unwrap(alpha), unwrap(beta), Types.ours(shape)));
    }

    @Override
    public void invoke(
            String operation, NDArray[] src, NDArray[] dest, PairList<String, ?> params) {
        invoke(operation, new NDList(), params);
    }

    @Override
    public NDList invoke(String operation, NDList src, PairList<String, ?> params) {
        throw Missing.operation(
                "NDManager.invoke, by which \"" + operation + "\" was asked for",
                "Use NDArray's own methods.");
    }

    private NDArray made(
            DataType type,
            Function<dev.trainbridge.ndarray.types.DataType, dev.trainbridge.ndarray.NDArray>
                    making) {
        dev.trainbridge.ndarray.NDArray held = Types.convert(making.apply(Types.ours(type)), type);
        return new DjlArray(
                this, device, type == DataType.COMPLEX64 ? Fourier.complex(held) : held, type);
    }

    /** A sparse array is held as a dense one. */
    private NDArray sparse(
            SparseFormat format, Buffer data, Shape dataShape, Shape shape, long[]... coordinates) {
        DjlArray dense = (DjlArray) zeros(shape, DataType.fromBuffer(data));
        try (NDManager scratch = newSubManager()) {
            NDIndex index = new NDIndex();
            Stream.of(coordinates).forEach(axis -> index.addIndices("{}", scratch.create(axis)));
            dense.set(index, scratch.create(data, dataShape));
        }
        return dense.withFormat(format);
    }

    private static final class Root extends DjlManager implements SystemNDManager {
        static final Root INSTANCE = new Root();

        Root() {
            super(null, Device.cpu(), null);
        }

        /** Each is new, so that it follows the property {@code trainbridge.engine}. */
        @Override
        public Manager ours() {
            return new Manager(dev.trainbridge.engine.Engine.getInstance(), null);
        }

        @Override
        public void attachInternal(String resourceId, AutoCloseable... resources) {}

        @Override
        public void attachUncappedInternal(String resourceId, AutoCloseable resource) {}

        @Override
        public void detachInternal(String resourceId) {}
    }
}
