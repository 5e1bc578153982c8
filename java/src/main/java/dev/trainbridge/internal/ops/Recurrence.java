package dev.trainbridge.internal.ops;

import dev.trainbridge.engine.DataException;
import dev.trainbridge.internal.array.Dispatch;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDArrays;
import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.ndarray.types.Shape;
import java.util.Arrays;
import java.util.List;
import java.util.Map;

/**
 * Layers of recurrent cells.
 *
 * @param cell "lstm", "gru", "rnn_tanh" or "rnn_relu"
 */
public record Recurrence(
        String cell, int layers, boolean bidirectional, boolean batchFirst, float dropRate) {
    /** Returns the shape of each state. */
    public Shape stateShape(Shape input, long stateSize) {
        if (input.dimension() != 3) {
            throw new DataException(
                    "A recurrent layer was given an input of shape "
                            + input
                            + ". Give it rows, time steps and features.");
        }
        return new Shape((long) layers * directions(), input.get(batchFirst ? 0 : 1), stateSize);
    }

    /**
     * Returns the outputs, and if asked the last states.
     *
     * @param inputs the sequences, and any first states
     * @param weights by layer, then weights before any biases, then by direction, then the input's
     *     before the state's
     */
    public NDList run(NDList inputs, NDList weights, boolean training, boolean returnState) {
        int perLayer = weights.size() / layers;
        if (weights.size() != 2 * layers * directions()
                && weights.size() != 4 * layers * directions()) {
            throw new DataException(
                    weights.size()
                            + " weights do not fit "
                            + layers
                            + " recurrent layers. Give two for each layer and direction, or four"
                            + " with biases.");
        }
        long stateSize = weights.get(1).size(-1);
        NDList firstStates = firstStates(inputs, weights.head(), stateSize);
        NDArray x = inputs.head().toType(weights.head().getDataType(), false);
        x = batchFirst ? x.swapAxes(0, 1) : x;
        long steps = x.size(0);
        List<NDList> lastStates = List.of(new NDList(), new NDList());
        for (int layer = 0; layer < layers; layer++) {
            NDList outputs = new NDList();
            for (int direction = 0; direction < directions(); direction++) {
                int done = layer * directions() + direction;
                boolean reversed = direction > 0;
                NDList operands = new NDList(reversed ? x.flip(0) : x);
                firstStates.forEach(state -> operands.add(state.get(done)));
                for (int i = 2 * direction; i < perLayer; i += 2 * directions()) {
                    operands.addAll(
                            weights.subNDList(layer * perLayer + i, layer * perLayer + i + 2));
                }
                // An LSTM's last cell state comes after its outputs.
                NDArray run =
                        Dispatch.apply(
                                cell,
                                new Shape(steps + states() - 1, x.size(1), stateSize),
                                x.getDataType(),
                                Map.of(),
                                operands.toArray());
                NDArray sequence = Shapes.narrow(run, 0, 0, steps);
                outputs.add(reversed ? sequence.flip(0) : sequence);
                for (int state = 0; returnState && state < states(); state++) {
                    lastStates.get(state).add(run.get(steps - 1 + state));
                }
            }
            NDArray joined = outputs.size() == 1 ? outputs.head() : NDArrays.concat(outputs, 2);
            x = Elementwise.dropout(joined, dropRate, training && layer < layers - 1);
        }
        NDList results = new NDList(batchFirst ? x.swapAxes(0, 1) : x);
        lastStates.stream()
                .filter(parts -> !parts.isEmpty())
                .forEach(parts -> results.add(NDArrays.stack(parts)));
        return results;
    }

    public int states() {
        return cell.equals("lstm") ? 2 : 1;
    }

    private int directions() {
        return bidirectional ? 2 : 1;
    }

    private NDList firstStates(NDList inputs, NDArray firstWeight, long stateSize) {
        Shape input = inputs.head().getShape();
        Shape shape = stateShape(input, stateSize);
        if (input.tail() != firstWeight.size(1)) {
            throw new DataException(
                    "A recurrent layer with a weight of shape "
                            + firstWeight.getShape()
                            + " was given an input of shape "
                            + input
                            + ". Their last axes must agree.");
        }
        NDList states = inputs.subNDList(1);
        if (states.size() > states()
                || states.stream().anyMatch(state -> !state.getShape().equals(shape))) {
            throw new DataException(
                    "The states have the shapes "
                            + Arrays.toString(states.getShapes())
                            + ". Give at most "
                            + states()
                            + ", of shape "
                            + shape
                            + ".");
        }
        states.replaceAll(state -> state.toType(firstWeight.getDataType(), false));
        while (states.size() < states()) {
            states.add(
                    inputs.getManager()
                            .zeros(new Shape(), firstWeight.getDataType())
                            .broadcast(shape));
        }
        return states;
    }
}
