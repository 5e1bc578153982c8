package dev.trainbridge.nn;

import dev.trainbridge.util.PairList;
import java.util.Map;

/** Parameters by name, in order. Not thread-safe. */
public class ParameterList extends PairList<String, Parameter> {
    public ParameterList() {}

    public ParameterList(Map<String, Parameter> map) {
        super(map);
    }
}
