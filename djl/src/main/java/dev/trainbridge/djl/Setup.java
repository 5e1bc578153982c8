package dev.trainbridge.djl;

import ai.djl.training.TrainingConfig;
import ai.djl.training.optimizer.Optimizer;
import dev.trainbridge.Device;
import dev.trainbridge.internal.Settings;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;

/**
 * What a trainer asks of its devices: its configuration, and the system properties for all that
 * DJL's has no word for.
 *
 * @param options keyword arguments of the Python trainer
 * @param shards whether the ranks share out the weights
 */
record Setup(Optimizer optimizer, List<Device> devices, Map<String, ?> options, boolean shards) {
    static Setup of(TrainingConfig config) {
        boolean shards = Settings.isOn(Sharding.PROPERTY, false);
        Settings.check(
                !(shards
                        && config instanceof TrainbridgeConfig extended
                        && extended.extras.containsKey(PythonListeners.AVERAGE)),
                "An average of the weights would hold the whole model on one device. With "
                        + Sharding.PROPERTY
                        + ", leave optWeightAverage out.");
        Map<String, Object> options = new HashMap<>();
        if (System.getProperty("trainbridge.graphs") != null) {
            options.put("graphs", Settings.isOn("trainbridge.graphs", true));
        }
        options.put("skip_non_finite", Settings.isOn("trainbridge.skipNonFinite", false));
        options.put("sync_batch_norm", Settings.isOn("trainbridge.syncBatchNorm", true));
        options.put("split", System.getProperty("trainbridge.split", "auto"));
        options.put("precision", System.getProperty("trainbridge.precision", "fp32"));
        if (config instanceof TrainbridgeConfig ours && ours.clipNorm != null) {
            options.put("clip_norm", ours.clipNorm);
        }
        String named = System.getProperty("trainbridge.devices");
        List<Device> devices =
                named == null
                        ? devicesOf(config.getDevices())
                        : Stream.of(named.split(",")).map(Device::fromName).toList();
        return new Setup(config.getOptimizer(), devices, options, shards);
    }

    /** DJL has only one CPU device, so each mention of it stands for another of ours. */
    static List<Device> devicesOf(ai.djl.Device... theirs) {
        List<Device> devices = new ArrayList<>();
        int cpus = 0;
        for (ai.djl.Device device : theirs) {
            boolean isCpu = device.equals(ai.djl.Device.cpu());
            devices.add(Device.of(device.getDeviceType(), isCpu ? cpus++ : device.getDeviceId()));
        }
        return devices;
    }
}
