package dev.trainbridge.nn;

import dev.trainbridge.MalformedModelException;
import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.Structure;
import dev.trainbridge.internal.array.Copies;
import dev.trainbridge.internal.array.HostArray;
import dev.trainbridge.internal.array.Role;
import dev.trainbridge.internal.array.Variable;
import dev.trainbridge.internal.ops.Assignment;
import dev.trainbridge.internal.params.Encoding;
import dev.trainbridge.internal.params.Loading;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import dev.trainbridge.training.initializer.Initializer;
import dev.trainbridge.training.initializer.XavierInitializer;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.util.concurrent.atomic.AtomicLong;

/**
 * One array of a block's weights. Its array always reads as the trainer last left it. Not
 * thread-safe.
 */
public class Parameter implements AutoCloseable {
    private static final AtomicLong IDS = new AtomicLong();

    private final String id = "parameter-" + IDS.incrementAndGet();
    private final String name;
    private final Type type;
    private Shape shape;
    private Initializer initializer;
    private NDArray array;
    private volatile boolean requiresGradient;
    private volatile boolean frozen;

    Parameter(Builder builder) {
        name = builder.name;
        type = builder.type;
        array = builder.array;
        shape = array == null ? builder.shape : array.getShape();
        initializer = builder.initializer == null ? type.getInitializer() : builder.initializer;
        requiresGradient = builder.requiresGradient;
        noteArray();
    }

    public static Builder builder() {
        return new Builder();
    }

    /** Returns what a {@code ParameterTracker} knows it by. */
    public String getId() {
        return id;
    }

    public String getName() {
        return name;
    }

    public Type getType() {
        return type;
    }

    public Shape getShape() {
        return shape;
    }

    public void setShape(Shape shape) {
        if (array != null && !shape.equals(this.shape)) {
            throw new IllegalStateException(
                    "The parameter \""
                            + name
                            + "\" has values of shape "
                            + this.shape
                            + ", but its block needs "
                            + shape
                            + ".");
        }
        this.shape = shape;
    }

    public NDArray getArray() {
        if (array == null) {
            throw new IllegalStateException(
                    "The parameter \""
                            + name
                            + "\" has no values yet. Call Trainer.initialize, and see that"
                            + " initializeChildBlocks reaches its block.");
        }
        return array;
    }

    /** Gives the parameter its first values, in place of an initializer. */
    public void setArray(NDArray array) {
        if (this.array != null) {
            throw new IllegalStateException(
                    "The parameter \"" + name + "\" already has values. Close it first.");
        }
        this.array = array;
        shape = array.getShape();
        noteArray();
    }

    public boolean requiresGradient() {
        return requiresGradient;
    }

    /** Stops or resumes its training. Batch statistics that are frozen stay as they are. */
    public void freeze(boolean freeze) {
        requiresGradient = !freeze;
        frozen = freeze;
        if (array != null) {
            Variable.of(array).setFrozen(frozen);
            array.setRequiresGradient(learns());
        }
    }

    public Initializer getInitializer() {
        return initializer;
    }

    public void setInitializer(Initializer initializer) {
        this.initializer = initializer;
    }

    public boolean isInitialized() {
        return array != null;
    }

    /** Draws its first values, unless it has some. */
    public void initialize(NDManager manager, DataType dataType) {
        if (array != null) {
            return;
        }
        if (shape == null || initializer == null) {
            throw new IllegalStateException(
                    "The parameter \""
                            + name
                            + "\" has no "
                            + (shape == null
                                    ? "shape. Use optShape, or setShape in prepare."
                                    : "initializer. Use optInitializer."));
        }
        NDArray drawn = initializer.initialize(manager, shape, dataType);
        if (!drawn.getShape().equals(shape)) {
            throw new DataException(
                    "The initializer gave \""
                            + name
                            + "\" the shape "
                            + drawn.getShape()
                            + ". Have it return "
                            + shape
                            + ".");
        }
        // A copy, so that an initializer which hands one array out twice ties no weights.
        array = Copies.duplicate(HostArray.of(drawn.toType(dataType, false)), manager);
        array.setName(name);
        noteArray();
    }

    public void save(DataOutputStream dos) throws IOException {
        dos.writeChar(array == null ? 'N' : 'P');
        if (array != null) {
            dos.writeByte(1);
            dos.writeUTF(name);
            Encoding.writeArray(dos, array);
        }
    }

    /** Reads its values. A trainer that is using the old ones goes on with the new. */
    public void load(NDManager manager, DataInputStream dis)
            throws IOException, MalformedModelException {
        char mark = dis.readChar();
        if (mark == 'N') {
            return;
        }
        if (mark != 'P' || dis.readByte() != 1 || !dis.readUTF().equals(name)) {
            throw new MalformedModelException("the parameter \"" + name + "\" is not in its place");
        }
        NDArray stored = Encoding.readArray(dis, manager);
        Loading.ifUnsound(dis, stored::close);
        if (shape != null && !shape.equals(stored.getShape())) {
            throw new MalformedModelException(
                    "\""
                            + name
                            + "\" has the shape "
                            + stored.getShape()
                            + " there, but "
                            + shape
                            + " here");
        }
        stored.setName(name);
        Loading.whenSound(
                dis,
                () -> {
                    if (array == null) {
                        setArray(stored);
                    } else {
                        Assignment.overwrite(array, stored);
                    }
                });
    }

    @Override
    public void close() {
        if (array != null) {
            Variable.of(array).reclaim();
            array.close();
            array = null;
            Structure.changed();
        }
    }

    private void noteArray() {
        if (array != null) {
            Variable.of(array).setRole(isStatistic() ? Role.STATISTIC : Role.WEIGHT);
            Variable.of(array).setFrozen(frozen);
            array.setRequiresGradient(learns());
        }
        Structure.changed();
    }

    private boolean learns() {
        return requiresGradient && !isStatistic() && array.getDataType().isFloating();
    }

    private boolean isStatistic() {
        return type == Type.RUNNING_MEAN || type == Type.RUNNING_VAR;
    }

    /** A parameter's role, which decides its default initializer. */
    public enum Type {
        WEIGHT(
                new XavierInitializer(
                        XavierInitializer.RandomType.GAUSSIAN, XavierInitializer.FactorType.IN, 2)),
        BIAS(Initializer.ZEROS),
        GAMMA(Initializer.ONES),
        BETA(Initializer.ZEROS),
        RUNNING_MEAN(Initializer.ZEROS),
        RUNNING_VAR(Initializer.ONES),
        OTHER(null);

        private final transient Initializer initializer;

        Type(Initializer initializer) {
            this.initializer = initializer;
        }

        public Initializer getInitializer() {
            return initializer;
        }
    }

    /** Builds a {@link Parameter}. */
    public static final class Builder {
        private String name = "";
        private Type type = Type.OTHER;
        private Shape shape;
        private Initializer initializer;
        private NDArray array;
        private boolean requiresGradient = true;

        Builder() {}

        public Builder setName(String name) {
            this.name = name;
            return this;
        }

        public Builder setType(Type type) {
            this.type = type;
            return this;
        }

        public Builder optShape(Shape shape) {
            this.shape = shape;
            return this;
        }

        public Builder optInitializer(Initializer initializer) {
            this.initializer = initializer;
            return this;
        }

        public Builder optArray(NDArray array) {
            this.array = array;
            return this;
        }

        public Builder optRequiresGrad(boolean requiresGrad) {
            requiresGradient = requiresGrad;
            return this;
        }

        public Parameter build() {
            return new Parameter(this);
        }
    }
}
