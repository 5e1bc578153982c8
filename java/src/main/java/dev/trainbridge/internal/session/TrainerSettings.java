package dev.trainbridge.internal.session;

import dev.trainbridge.Device;
import dev.trainbridge.internal.Settings;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.remote.Place;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/**
 * What a Python trainer is made with, besides its weights.
 *
 * @param optimizer its name in Python
 * @param optimizerSettings its keyword arguments, except the rate, which comes with each step
 * @param options keyword arguments of the trainer
 * @param ranksShareBatches whether every rank records the whole of each batch, and Python shares
 *     out the rows
 */
public record TrainerSettings(
        String engine,
        List<Device> devices,
        String optimizer,
        Map<String, ?> optimizerSettings,
        Map<String, ?> options,
        boolean ranksShareBatches) {
    private static final double DEFAULT_RANK_SECONDS = 600;

    /** Takes from the system properties how to split, where the options do not say. */
    public TrainerSettings {
        Map<String, Object> all = new HashMap<>(options);
        all.putIfAbsent("split", System.getProperty("trainbridge.split", "auto"));
        all.putIfAbsent("sync_batch_norm", Settings.isOn("trainbridge.syncBatchNorm", true));
        options = Map.copyOf(all);
    }

    public boolean alwaysSplits() {
        return "always".equals(options.get("split"));
    }

    boolean captures() {
        return Boolean.TRUE.equals(options.get("graphs"));
    }

    boolean synchronises() {
        return !Boolean.FALSE.equals(options.get("sync_batch_norm"));
    }

    double rankSeconds() {
        return options.get("rank_timeout") instanceof Double given ? given : DEFAULT_RANK_SECONDS;
    }

    List<String> deviceNames() {
        return devices.stream().map(Device::toString).toList();
    }

    Place firstPlace() {
        return new Place(engine, devices.get(0).isGpu() ? devices.get(0).getDeviceId() : -1);
    }

    /** Returns them as Python reads them, for these weights and so many scores in each batch. */
    Map<String, ?> plain(Weights weights, int scores) {
        Map<String, Object> plain = new HashMap<>();
        plain.putAll(Map.of("engine", engine, "devices", deviceNames(), "options", options));
        plain.putAll(Map.of("optimizer", optimizer, "settings", optimizerSettings));
        plain.putAll(Map.of("names", weights.names(), "statistics", weights.statistics()));
        plain.putAll(Map.of("ranks_share_batches", ranksShareBatches, "scores", scores));
        plain.put("sharding", weights.sharding());
        plain.put("seed", Randomness.stream().nextInt(Integer.MAX_VALUE));
        return plain;
    }
}
