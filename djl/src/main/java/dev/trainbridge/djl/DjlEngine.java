package dev.trainbridge.djl;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.engine.StandardCapabilities;
import ai.djl.ndarray.NDManager;
import ai.djl.training.GradientCollector;
import ai.djl.training.ParameterServer;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.util.RandomUtils;
import dev.trainbridge.djl.array.DjlManager;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.bridge.Bridge;
import java.util.Arrays;
import java.util.stream.Stream;

/** trainbridge as DJL sees it. Thread-safe. */
final class DjlEngine extends Engine {
    static final DjlEngine INSTANCE = new DjlEngine();
    static final System.Logger LOG = System.getLogger("dev.trainbridge");

    private volatile Device[] own; // Asked for once, since every base manager needs the first.

    private DjlEngine() {
        if (System.getenv("MASTER_ADDR") != null) { // The ranks of a job must shuffle alike.
            RandomUtils.RANDOM.setSeed(Randomness.stream().nextLong());
        }
    }

    @Override
    public Engine getAlternativeEngine() {
        return null;
    }

    @Override
    public String getEngineName() {
        return Trainbridge.ENGINE_NAME;
    }

    @Override
    public int getRank() {
        return Provider.RANK;
    }

    @Override
    public String getVersion() {
        return Bridge.version();
    }

    @Override
    public boolean hasCapability(String capability) {
        return StandardCapabilities.CUDA.equals(capability) && defaultDevice().isGpu();
    }

    @Override
    public int getGpuCount() {
        return Faults.asDjls(() -> dev.trainbridge.engine.Engine.getInstance().getGpuCount());
    }

    @Override
    public Device defaultDevice() {
        return getDevices(1)[0];
    }

    @Override
    public Device[] getDevices(int maxGpus) {
        if (maxGpus <= 0) {
            return new Device[] {Device.cpu()};
        }
        if (own == null) {
            own =
                    Stream.of(
                                    Faults.asDjls(
                                            dev.trainbridge.engine.Engine.getInstance()
                                                    ::getDevices))
                            .map(device -> Device.of(device.getDeviceType(), device.getDeviceId()))
                            .toArray(Device[]::new);
        }
        return Arrays.copyOf(own, Math.min(maxGpus, own.length));
    }

    @Override
    public Model newModel(String name, Device device) {
        return new DjlModel(name, newBaseManager(device));
    }

    @Override
    public NDManager newBaseManager() {
        return newBaseManager(null);
    }

    @Override
    public NDManager newBaseManager(Device device) {
        return DjlManager.system().newSubManager(device == null ? defaultDevice() : device);
    }

    @Override
    public GradientCollector newGradientCollector() {
        return new DjlCollector();
    }

    @Override
    public ParameterServer newParameterServer(Optimizer optimizer) {
        if (optimizer != null) { // Our own trainer shows DJL none.
            LOG.log(
                    System.Logger.Level.WARNING,
                    "A Trainer or a ParameterServer that is made directly computes on one device"
                            + " at a time, and has no gradient check. Use"
                            + " Model.newTrainer.");
        }
        return super.newParameterServer(optimizer);
    }

    @Override
    public void setRandomSeed(int seed) {
        super.setRandomSeed(seed);
        Randomness.seed(seed);
    }
}
