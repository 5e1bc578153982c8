package dev.trainbridge.metric;

/** One named measurement. Immutable. */
public class Metric {
    private final String name;
    private final double value;

    public Metric(String metricName, Number value) {
        name = metricName;
        this.value = value.doubleValue();
    }

    public String getMetricName() {
        return name;
    }

    public Double getValue() {
        return value;
    }

    @Override
    public String toString() {
        return name + ": " + value;
    }
}
