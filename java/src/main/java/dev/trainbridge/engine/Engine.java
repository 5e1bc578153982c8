package dev.trainbridge.engine;

import dev.trainbridge.Device;
import dev.trainbridge.internal.array.Manager;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.remote.RemoteEngine;
import dev.trainbridge.internal.training.EngineCollector;
import dev.trainbridge.ndarray.NDManager;
import dev.trainbridge.training.GradientCollector;
import java.util.List;
import java.util.concurrent.atomic.AtomicBoolean;

/** PyTorch or MXNet. Thread-safe. */
public final class Engine {
    private static final List<Engine> ENGINES = List.of(new Engine("PyTorch"), new Engine("MXNet"));

    private final String name;
    private final AtomicBoolean complained = new AtomicBoolean();

    private Engine(String name) {
        this.name = name;
    }

    /** Returns the engine that the property {@code trainbridge.engine} names, else PyTorch. */
    public static Engine getInstance() {
        return getEngine(System.getProperty("trainbridge.engine", "PyTorch"));
    }

    /** Returns "PyTorch" or "MXNet". It is loaded when first used. */
    public static Engine getEngine(String engineName) {
        for (Engine engine : ENGINES) {
            if (engine.name.equalsIgnoreCase(engineName)) {
                return engine;
            }
        }
        throw new EngineException(
                "There is no engine called \"" + engineName + "\". Use \"PyTorch\" or \"MXNet\".");
    }

    public String getEngineName() {
        return name;
    }

    /** Returns how many GPUs {@link #getDevices()} has, and logs why if some cannot be used. */
    public int getGpuCount() {
        return askForGpus().own().size();
    }

    /** Returns every visible GPU, or in a job this rank's own, else the CPU. */
    public Device[] getDevices() {
        return getDevices(Integer.MAX_VALUE);
    }

    /** Returns at most this many GPUs, or the CPU where that leaves none. */
    public Device[] getDevices(int maxGpus) {
        Device[] gpus =
                askForGpus().own().stream()
                        .limit(Math.max(maxGpus, 0))
                        .map(Device::gpu)
                        .toArray(Device[]::new);
        return gpus.length == 0 ? new Device[] {Device.cpu()} : gpus;
    }

    public Device defaultDevice() {
        return getDevices(1)[0];
    }

    /**
     * Fixes initial weights, random arrays, shuffling and dropout from here on, for both engines.
     */
    public void setRandomSeed(int seed) {
        Randomness.seed(seed);
    }

    /** Starts to record this thread's operations, for their gradients. */
    public GradientCollector newGradientCollector() {
        return new EngineCollector();
    }

    public NDManager newBaseManager() {
        return new Manager(this, null);
    }

    @Override
    public String toString() {
        return name;
    }

    private RemoteEngine.Gpus askForGpus() {
        RemoteEngine.Gpus gpus = new RemoteEngine(name).gpus();
        if (gpus.complaint() != null && !complained.getAndSet(true)) {
            System.getLogger("dev.trainbridge").log(System.Logger.Level.WARNING, gpus.complaint());
        }
        return gpus;
    }
}
