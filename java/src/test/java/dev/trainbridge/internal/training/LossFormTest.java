package dev.trainbridge.internal.training;

import static org.junit.jupiter.api.Assertions.assertEquals;

import dev.trainbridge.internal.array.Node;
import dev.trainbridge.internal.array.Trace;
import dev.trainbridge.ndarray.NDArray;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.ArrayList;
import java.util.List;
import java.util.function.UnaryOperator;
import org.junit.jupiter.api.Test;

class LossFormTest {
    private static LossForm formOf(UnaryOperator<NDArray> loss) {
        List<List<Node>> traces = new ArrayList<>();
        int node = 0;
        for (int rows : new int[] {3, 6}) {
            try (Trace trace = Trace.begin(NDManager.newBaseManager(), List.of())) {
                node = trace.nodeOf(loss.apply(trace.input(new Shape(rows, 2), DataType.FLOAT32)));
                traces.add(trace.nodes());
            }
        }
        return LossForm.of(traces.get(0), traces.get(1), node);
    }

    @Test
    void separableLossesAreRecognized() {
        assertEquals(
                LossForm.MEAN,
                formOf(x -> x.square().add(1).sqrt().mean().mul(3).add(x.abs().mean())));
        assertEquals(LossForm.MEAN, formOf(x -> x.div(x.size(0)).sum()));
        assertEquals(LossForm.SUM, formOf(x -> x.mean(new int[] {1}).sum().div(3)));
        assertEquals(LossForm.RATIO, formOf(x -> x.sum().div(x.gt(0).sum())));
    }

    @Test
    void theRestAreNotMistakenForMeans() {
        assertEquals(LossForm.INSEPARABLE, formOf(x -> x.square().mean().sqrt()));
        assertEquals(LossForm.INSEPARABLE, formOf(x -> x.sum().add(x.mean())));
        assertEquals(LossForm.INSEPARABLE, formOf(x -> x.sub(x.mean()).square().mean()));
        assertEquals(LossForm.INSEPARABLE, formOf(x -> x.mean().mul(x.abs().mean())));
    }
}
