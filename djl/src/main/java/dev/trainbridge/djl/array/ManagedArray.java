package dev.trainbridge.djl.array;

import ai.djl.Device;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.NDScope;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.ndarray.types.SparseFormat;
import dev.trainbridge.internal.array.Copies;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Sharing;
import dev.trainbridge.internal.array.Values;
import dev.trainbridge.internal.array.View;
import dev.trainbridge.internal.ops.Assignment;
import dev.trainbridge.internal.ops.Elementwise;
import dev.trainbridge.internal.ops.Fourier;
import dev.trainbridge.internal.ops.Layout;
import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.charset.Charset;
import java.util.Arrays;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.UnaryOperator;
import java.util.stream.DoubleStream;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/** The first part of {@link DjlArray}: what it holds, who owns it, and reading and writing it. */
abstract class ManagedArray implements NDArray {
    private static final AtomicLong MADE = new AtomicLong();

    private final String uid = "array-" + MADE.incrementAndGet();
    private final Device device;
    private volatile DjlManager manager;
    private HostArray values; // Complex numbers have a last axis of 2. Strings have zeros.
    private DataType type;
    private Shape shape;
    private SparseFormat format = SparseFormat.DENSE;
    private String[] strings;

    ManagedArray(
            DjlManager manager,
            Device device,
            dev.trainbridge.ndarray.NDArray values,
            DataType type) {
        this.manager = manager;
        this.device = device;
        this.values = HostArray.of(values);
        this.type = type;
        this.values.placeOn(Device.cpu().equals(device) ? -1 : manager.placeOf(device).gpu());
        this.values.moveTo(manager.ours());
        manager.attachInternal(uid, this);
        NDScope.register(this);
    }

    /** Returns the array that this one stands for. */
    public dev.trainbridge.ndarray.NDArray ours() {
        if (type == DataType.STRING && !namesAMethod() || type == DataType.COMPLEX64) {
            throw Missing.type(type);
        }
        return values;
    }

    /** Such an input tells a script which method to run, and its values are of no account. */
    private boolean namesAMethod() {
        return getName() != null && getName().startsWith("module_method:");
    }

    final HostArray stored() {
        return values;
    }

    /** Returns the name of the engine that computes it. DJL's of that name sets the rules. */
    final String engine() {
        return manager.ours().getEngine().getEngineName();
    }

    final boolean followsMxnet() {
        return engine().equals("MXNet");
    }

    /** Wraps an operation's result, which belongs to this array's manager and device. */
    final DjlArray result(dev.trainbridge.ndarray.NDArray made) {
        return result(made, Types.djls(made.getDataType()));
    }

    final DjlArray result(dev.trainbridge.ndarray.NDArray made, DataType madeType) {
        dev.trainbridge.ndarray.NDArray own =
                made == values ? values.duplicateIn(values.getManager()) : made;
        own.setName(null);
        return new DjlArray(manager, device, own, madeType);
    }

    final NDList results(dev.trainbridge.ndarray.NDList made) {
        NDList wrapped = new NDList(made.size());
        made.forEach(each -> wrapped.add(result(each)));
        return wrapped;
    }

    /** Applies operations as one. */
    final DjlArray map(UnaryOperator<dev.trainbridge.ndarray.NDArray> steps) {
        return result(Elementwise.fused(() -> steps.apply(ours())));
    }

    /**
     * Applies operations that only move elements, and so keep a type that is held in a wider one.
     */
    final DjlArray move(UnaryOperator<dev.trainbridge.ndarray.NDArray> steps) {
        return result(Elementwise.fused(() -> steps.apply(ours())), type);
    }

    /** Returns this array as it is now. It is taken before the selection that a view is made of. */
    final View.Source now() {
        return new View.Source(values);
    }

    /** Has the result of a selection share the source's elements, on PyTorch. MXNet copies. */
    static DjlArray view(View.Source source, NDArray selected, UnaryOperator<Layout> selection) {
        DjlArray result = (DjlArray) selected;
        if (!result.followsMxnet()) {
            Layout.link(source, result.stored(), selection);
        }
        return result;
    }

    /** Does the same for a selection of all the elements, in their order. */
    static DjlArray view(View.Source source, NDArray reshaped) {
        dev.trainbridge.ndarray.types.Shape target = ((DjlArray) reshaped).stored().getShape();
        return view(source, reshaped, layout -> layout.reshape(target));
    }

    /** Takes the values of operations on itself. */
    final NDArray change(UnaryOperator<dev.trainbridge.ndarray.NDArray> steps) {
        Assignment.overwrite(
                values,
                Elementwise.fused(
                        () -> {
                            dev.trainbridge.ndarray.NDArray made = steps.apply(ours());
                            return made == values
                                    ? made.duplicate()
                                    : made.toType(values.getDataType(), false);
                        }));
        return this;
    }

    final void setStrings(String[] strings) {
        this.strings = strings;
    }

    final NDArray withFormat(SparseFormat format) {
        this.format = format;
        return this;
    }

    @Override
    public String getName() {
        return values.getName();
    }

    @Override
    public void setName(String name) {
        values.setName(name);
    }

    @Override
    public String getUid() {
        return uid;
    }

    @Override
    public DataType getDataType() {
        return type;
    }

    @Override
    public Device getDevice() {
        return device;
    }

    @Override
    public Shape getShape() {
        if (shape == null) {
            shape =
                    Types.djls(
                            type == DataType.COMPLEX64
                                    ? values.getShape().slice(0, -1)
                                    : values.getShape());
        }
        return shape;
    }

    @Override
    public SparseFormat getSparseFormat() {
        return format;
    }

    @Override
    public DjlManager getManager() {
        return manager;
    }

    @Override
    public void attach(NDManager owner) {
        requireOurs(owner).attachInternal(uid, this);
        moveTo(owner);
        values.attach(values.getManager()); // A sign that it will be read later.
    }

    @Override
    public void returnResource(NDManager owner) {
        owner.attachUncappedInternal(uid, this);
        moveTo(owner);
    }

    @Override
    public void tempAttach(NDManager owner) {
        DjlManager original = manager;
        requireOurs(owner);
        original.detachInternal(uid);
        owner.tempAttachInternal(original, uid, this);
        moveTo(owner);
    }

    @Override
    public void detach() {
        attach(DjlManager.system());
    }

    @Override
    public boolean isReleased() {
        return values.isReleased();
    }

    @Override
    public void close() {
        values.close();
        manager.detachInternal(uid);
    }

    @Override
    public void setRequiresGradient(boolean requiresGrad) {
        ours().setRequiresGradient(requiresGrad);
    }

    @Override
    public boolean hasGradient() {
        return values.hasGradient();
    }

    @Override
    public NDArray getGradient() {
        return result(ours().getGradient());
    }

    @Override
    public NDArray stopGradient() {
        View.Source source = now();
        DjlArray result = result(ours().stopGradient(), type);
        Layout.link(source, result.stored(), Layout::stopGradient); // A view on MXNet too.
        return result;
    }

    @Override
    public NDArray duplicate() {
        return copyOn(device);
    }

    @Override
    public NDArray toDevice(Device target, boolean copy) {
        return copy || !target.equals(device) ? copyOn(target) : this;
    }

    @Override
    public NDArray toDense() {
        return copyOn(device).withFormat(SparseFormat.DENSE);
    }

    @Override
    public NDArray toSparse(SparseFormat target) {
        return copyOn(device).withFormat(target);
    }

    @Override
    public NDArray toType(DataType target, boolean copy) {
        if (target == type) {
            return copy ? duplicate() : this;
        }
        dev.trainbridge.ndarray.NDArray converted = Types.convert(ours(), target);
        NDArray made =
                result(
                        target == DataType.COMPLEX64 ? Fourier.complex(converted) : converted,
                        target);
        made.setName(getName());
        return made;
    }

    @Override
    public ByteBuffer toByteBuffer(boolean tryDirect) {
        return Types.write(values, type);
    }

    @Override
    public float[] toFloatArray() {
        return type == DataType.FLOAT32 ? values.toFloatArray() : NDArray.super.toFloatArray();
    }

    @Override
    public String[] toStringArray(Charset charset) {
        if (strings == null) {
            throw new IllegalStateException("The array holds " + type + ", not strings.");
        }
        return strings.clone();
    }

    // DJL's own getters slice the array first, which would be another operation to run.

    @Override
    public float getFloat(long... indices) {
        return ours().getFloat(indices);
    }

    @Override
    public double getDouble(long... indices) {
        return ours().getDouble(indices);
    }

    @Override
    public int getInt(long... indices) {
        return ours().getInt(indices);
    }

    @Override
    public long getLong(long... indices) {
        return ours().getLong(indices);
    }

    @Override
    public boolean getBoolean(long... indices) {
        return ours().getBoolean(indices);
    }

    @Override
    public void set(Buffer buffer) {
        refill(values, Types.read(values.getManager(), buffer, values.getShape(), type));
    }

    @Override
    public void copyTo(NDArray array) {
        if (array instanceof DjlArray other) {
            refill(HostArray.of(other.ours()), ours().duplicate());
        } else {
            array.set(toByteBuffer());
        }
    }

    @Override
    public void intern(NDArray replaced) {
        ManagedArray other = (ManagedArray) manager.from(replaced);
        if (other == this) {
            return;
        }
        if (!values.isVariable()) {
            Sharing.of(values).stop();
        }
        // Written in place where it can be, since a trainer knows its weights by identity.
        if (other.type == type && other.values.getShape().equals(values.getShape())) {
            Assignment.overwrite(values, other.values.duplicateIn(values.getManager()));
        } else {
            HostArray old = values;
            values = HostArray.of(other.values.duplicateIn(old.getManager()));
            values.setName(old.getName());
            values.placeOn(old.gpu());
            old.close();
            type = other.type;
            shape = null;
        }
        strings = other.strings;
        replaced.close();
    }

    @Override
    public boolean contentEquals(Number number) {
        return number != null
                && !type.isBoolean()
                && (type == DataType.FLOAT32
                        ? DoubleStream.of(Values.doubles(values))
                                .allMatch(value -> value == number.floatValue())
                        : Stream.of(ours().toArray()).allMatch(value -> same(value, number)));
    }

    @Override
    public boolean contentEquals(NDArray other) {
        if (other == null || !shapeEquals(other) || other.getDataType() != type) {
            return false;
        }
        if (type == DataType.STRING) {
            return Arrays.equals(strings, other.toStringArray());
        }
        Number[] own = values.toArray();
        Number[] others = manager.from(other).stored().toArray();
        return IntStream.range(0, own.length).allMatch(i -> same(own[i], others[i]));
    }

    @Override
    public boolean equals(Object other) {
        return other instanceof NDArray array && contentEquals(array);
    }

    /** Equal arrays have equal contents, which may change. */
    @Override
    public int hashCode() {
        return 0;
    }

    @Override
    public String toString() {
        return type == DataType.COMPLEX64 ? "complex " + values : toDebugString();
    }

    private static boolean same(Number a, Number b) {
        return a.doubleValue() == b.doubleValue() && a.longValue() == b.longValue();
    }

    private ManagedArray copyOn(Device target) {
        // Values are shared until they are used, except that none may go on taking up a card.
        boolean leavesCard = device.isGpu() && !target.isGpu() && !Dispatch.isDeferred();
        dev.trainbridge.ndarray.NDArray same =
                leavesCard
                        ? Copies.duplicate(values, values.getManager())
                        : values.duplicateIn(values.getManager());
        ManagedArray copy = new DjlArray(manager, target, same, type);
        copy.setName(getName());
        copy.strings = strings;
        copy.format = format;
        return copy;
    }

    private static DjlManager requireOurs(NDManager owner) {
        if (owner instanceof DjlManager own) {
            return own;
        }
        throw new IllegalArgumentException(
                "An array of the Trainbridge engine cannot join a manager of another. Copy it there"
                        + " with manager.from(array).");
    }

    private void moveTo(NDManager owner) {
        DjlManager next = requireOurs(owner);
        if (next != manager) {
            manager.detachInternal(uid);
            values.moveTo(next.ours());
            manager = next;
        }
    }

    /** DJL's PyTorch engine gives the array new memory for this, and its views keep the old. */
    private void refill(HostArray array, dev.trainbridge.ndarray.NDArray made) {
        if (!followsMxnet()) {
            Sharing.of(array).leaveViews();
        }
        Assignment.overwrite(array, made);
    }
}
