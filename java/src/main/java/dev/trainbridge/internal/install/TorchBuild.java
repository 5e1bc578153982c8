package dev.trainbridge.internal.install;

import dev.trainbridge.internal.Json;
import java.util.Map;

/**
 * The build of PyTorch on PyPI that this machine's driver and GPUs can use.
 *
 * @param name such as cu128, or "" for the newest
 * @param newestPython the 14 of 3.14
 */
record TorchBuild(String name, String requirement, int newestPython, Use use) {
    static final TorchBuild WITHOUT_GPUS = newest(Use.HAS_NO_GPU);

    // A driver can hang.
    private static final String DEADLINE = "import signal; signal.alarm(30)\n";

    /** What it will compute on. */
    enum Use {
        HAS_NO_GPU,
        SERVES_GPUS,
        SERVES_NONE
    }

    /** Asks the driver, with the package's own scripts. They need nothing to be installed. */
    static TorchBuild choose(String python, CarriedPackage carried) throws InterruptedException {
        String report = lastLineOf(python, DEADLINE + carried.text("devices/cuda_probe.py"), "");
        String answer = lastLineOf(python, carried.text("devices/torch_builds.py"), report);
        if (answer.isEmpty()) {
            return WITHOUT_GPUS;
        }
        Map<?, ?> build = (Map<?, ?>) Json.read(answer);
        if (build.get("name") instanceof String name && build.get("index_url") == null) {
            int newestPython = ((Long) build.get("newest_python")).intValue();
            return new TorchBuild(
                    name, (String) build.get("requirement"), newestPython, Use.SERVES_GPUS);
        }
        return (Long) build.get("gpus") == 0 ? WITHOUT_GPUS : newest(Use.SERVES_NONE);
    }

    private static TorchBuild newest(Use use) {
        return new TorchBuild("", "torch", Integer.MAX_VALUE, use);
    }

    private static String lastLineOf(String python, String script, String argument)
            throws InterruptedException {
        Command done = Command.run(python, "-I", "-S", "-c", script, argument);
        return done.succeeded() ? done.output().substring(done.output().lastIndexOf('\n') + 1) : "";
    }
}
