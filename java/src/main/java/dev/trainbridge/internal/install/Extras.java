package dev.trainbridge.internal.install;

import dev.trainbridge.engine.EngineException;
import java.io.IOException;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Set;

/** Adding one of the package's extras to an environment of the jar's own, while it runs. */
public final class Extras {
    private Extras() {}

    /**
     * Installs it if it is missing, or if an earlier install was cut short.
     *
     * @param minor the 12 of Python 3.12
     */
    public static void install(String extra, boolean isMissing, Path folder, Path python, int minor)
            throws InterruptedException {
        // It is there until the installer has ended well.
        Path wanted = folder.resolve(extra + "-requirements.txt");
        if (!isMissing && !Files.exists(wanted)) {
            return;
        }
        try (FileChannel lock = Environment.openLock(folder.getParent())) {
            Environment.await(lock, folder);
            // With what is there already, so that the installer keeps to its versions.
            Set<String> requirements =
                    new LinkedHashSet<>(Files.readAllLines(folder.resolve(Environment.RECEIPT)));
            requirements.addAll(new CarriedPackage().requirements(List.of(extra)));
            Files.write(wanted, requirements);
            Environment.say("Adding " + extra + " to " + folder + ". This happens once.");
            Path scratch = Files.createDirectories(folder.resolve("tmp"));
            new Packages(new Interpreter(python.toString(), minor), folder, python, scratch)
                    .add(wanted);
            Environment.delete(scratch);
            Files.delete(wanted);
        } catch (IOException e) {
            throw new EngineException(
                    "trainbridge could not add "
                            + extra
                            + " to "
                            + folder
                            + ": "
                            + e
                            + ". Free some space, or name another folder in TRAINBRIDGE_CACHE.",
                    e);
        }
    }
}
