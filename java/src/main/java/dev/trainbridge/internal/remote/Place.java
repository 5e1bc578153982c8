package dev.trainbridge.internal.remote;

import java.util.List;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/**
 * Where arrays are computed, and may stay.
 *
 * @param gpu its ordinal, or -1 for the CPU
 */
public record Place(String engine, int gpu) {
    private static final Set<Place> FOUND = ConcurrentHashMap.newKeySet();

    /** Returns it, or throws if the engine has no such GPU. */
    public Place checked() {
        if (isGpu() && !FOUND.contains(this)) {
            new RemoteEngine(engine).checkDevices(List.of("gpu:" + gpu));
            FOUND.add(this);
        }
        return this;
    }

    public boolean isGpu() {
        return gpu >= 0;
    }

    @Override
    public String toString() {
        return engine + (isGpu() ? " gpu:" + gpu : " cpu");
    }
}
