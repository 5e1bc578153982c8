package dev.trainbridge;

import dev.trainbridge.engine.DeviceException;
import java.util.List;
import java.util.Locale;
import java.util.Objects;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * A place for a replica. Unlike DJL's, CPU devices with different numbers are distinct. Immutable.
 */
public final class Device {
    private static final Pattern NAME = Pattern.compile("(cpu|gpu|cuda):?([0-9]{1,9})?");
    private static final Device CPU = new Device(Type.CPU, -1);

    private final String type;
    private final int id;

    private Device(String type, int id) {
        this.type = type;
        this.id = id;
    }

    /** Returns a "cpu" or "gpu" device. Whether it exists is checked when a trainer asks for it. */
    public static Device of(String deviceType, int deviceId) {
        if (Type.CPU.equals(deviceType) && deviceId == -1) {
            return CPU;
        }
        if (!List.of(Type.CPU, Type.GPU).contains(deviceType) || deviceId < 0) {
            throw new DeviceException(
                    deviceType
                            + "("
                            + deviceId
                            + ") is not a device. Use \"cpu\" or \"gpu\", numbered from 0.",
                    null);
        }
        return new Device(deviceType, deviceId);
    }

    /** Reads a name such as "cpu", "cpu:1", "gpu0" or "cuda:0". */
    public static Device fromName(String deviceName) {
        Matcher name = NAME.matcher(deviceName.strip().toLowerCase(Locale.ROOT));
        if (!name.matches()) {
            throw new DeviceException(
                    "\""
                            + deviceName
                            + "\" is not a device. Name devices like cpu:0, cpu:1 or gpu:0.",
                    null);
        }
        boolean cpu = name.group(1).equals(Type.CPU);
        if (name.group(2) == null) {
            return cpu ? cpu() : gpu();
        }
        return of(cpu ? Type.CPU : Type.GPU, Integer.parseInt(name.group(2)));
    }

    /** Returns the host, which as a training device is CPU 0. */
    public static Device cpu() {
        return CPU;
    }

    public static Device gpu() {
        return gpu(0);
    }

    public static Device gpu(int deviceId) {
        return of(Type.GPU, deviceId);
    }

    public String getDeviceType() {
        return type;
    }

    public int getDeviceId() {
        return id;
    }

    public boolean isGpu() {
        return type.equals(Type.GPU);
    }

    @Override
    public boolean equals(Object other) {
        return other instanceof Device device
                && type.equals(device.type)
                && Math.max(id, 0) == Math.max(device.id, 0);
    }

    @Override
    public int hashCode() {
        return Objects.hash(type, Math.max(id, 0));
    }

    @Override
    public String toString() {
        return type + "(" + (id < 0 ? "" : id) + ")";
    }

    /** The names of the device types. */
    public interface Type {
        String CPU = "cpu";
        String GPU = "gpu";
    }
}
