package dev.trainbridge.metric;

import java.util.ArrayList;
import java.util.Comparator;
import java.util.LinkedHashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;

/** Series of measurements by name. Thread-safe. */
public class Metrics {
    private final Map<String, List<Metric>> series = new LinkedHashMap<>();

    public Metrics() {}

    public synchronized void addMetric(Metric metric) {
        series.computeIfAbsent(metric.getMetricName(), name -> new ArrayList<>()).add(metric);
    }

    public void addMetric(String name, Number value) {
        addMetric(new Metric(name, value));
    }

    public synchronized boolean hasMetric(String name) {
        return series.containsKey(name);
    }

    /** Returns a series, oldest first, which is empty for an unknown name. */
    public synchronized List<Metric> getMetric(String name) {
        return List.copyOf(series.getOrDefault(name, List.of()));
    }

    public synchronized Set<String> getMetricNames() {
        return new LinkedHashSet<>(series.keySet());
    }

    public synchronized Metric latestMetric(String name) {
        List<Metric> values = required(name);
        return values.get(values.size() - 1);
    }

    public synchronized double mean(String metricName) {
        return required(metricName).stream().mapToDouble(Metric::getValue).average().orElseThrow();
    }

    /** Returns the measurement that this percentage of the series lies below. */
    public synchronized Metric percentile(String metricName, int percentile) {
        List<Metric> sorted =
                required(metricName).stream()
                        .sorted(Comparator.comparing(Metric::getValue))
                        .toList();
        return sorted.get(
                (int) Math.min(sorted.size() - 1, (long) sorted.size() * percentile / 100));
    }

    private List<Metric> required(String name) {
        if (!hasMetric(name)) {
            throw new IllegalArgumentException(
                    "There is no metric \"" + name + "\". There are " + series.keySet() + ".");
        }
        return series.get(name);
    }
}
