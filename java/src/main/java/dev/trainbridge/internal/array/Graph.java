package dev.trainbridge.internal.array;

import dev.trainbridge.internal.Json;
import dev.trainbridge.internal.bridge.Bridge;
import dev.trainbridge.ndarray.types.DataType;
import dev.trainbridge.ndarray.types.Shape;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/**
 * Operations as Python reads them, with no scalar's value and no array's. Most steps repeat a graph
 * that Python has, so it is compared as it is, and becomes text only to be sent. Immutable.
 */
public final class Graph {
    private final List<Line> lines;
    private final Map<String, List<Integer>> lists;
    private final int hash;

    /** One node, whose operands are named by their positions. */
    record Line(
            String operation,
            int[] operands,
            Map<String, ?> attributes,
            Shape shape,
            DataType type) {
        boolean isLike(Line other) {
            return operation.equals(other.operation)
                    && type == other.type
                    && shape.equals(other.shape)
                    && Arrays.equals(operands, other.operands)
                    && areSame(attributes, other.attributes);
        }

        List<Object> asJson() {
            return List.of(
                    operation, operands, attributes, shape.getShape(), Bridge.typeName(type));
        }
    }

    Graph(List<Line> lines, Map<String, List<Integer>> lists) {
        this.lines = lines;
        this.lists = lists;
        int mixed = 0;
        for (Line line : lines) {
            mixed = 31 * mixed + line.operation.hashCode() + line.shape.hashCode();
            // The slices of a data set differ in nothing else.
            mixed += Objects.hashCode(line.attributes.get("start"));
        }
        hash = mixed;
    }

    /** Compares attributes, which may hold arrays and further attributes. */
    static boolean areSame(Map<?, ?> ours, Map<?, ?> theirs) {
        if (ours == theirs) {
            return true;
        }
        for (Map.Entry<?, ?> entry : ours.entrySet()) {
            Object other = theirs.get(entry.getKey());
            if (entry.getValue() instanceof Map<?, ?> inner && other instanceof Map<?, ?> map
                    ? !areSame(inner, map)
                    : !Objects.deepEquals(entry.getValue(), other)) {
                return false;
            }
        }
        return ours.size() == theirs.size();
    }

    /** Returns its JSON. */
    public String text() {
        Map<String, Object> whole = new LinkedHashMap<>(lists);
        whole.put("nodes", lines.stream().map(Line::asJson).toList());
        return Json.write(whole);
    }

    @Override
    public boolean equals(Object object) {
        if (!(object instanceof Graph other) || lines.size() != other.lines.size()) {
            return false;
        }
        for (int i = 0; i < lines.size(); i++) {
            if (!lines.get(i).isLike(other.lines.get(i))) {
                return false;
            }
        }
        return lists.equals(other.lists);
    }

    @Override
    public int hashCode() {
        return hash;
    }
}
