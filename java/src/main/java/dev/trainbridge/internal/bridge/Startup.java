package dev.trainbridge.internal.bridge;

import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.install.Environment;
import dev.trainbridge.internal.install.Extras;
import dev.trainbridge.internal.install.PythonSettings;

import java.nio.file.Path;
import java.util.List;
import java.util.Optional;

/** Finding a Python with this jar's version of the package: the user's, or else the jar's own. */
final class Startup {
    private Startup() {}

    /** Starts one, and connects the bridge to it. The engine is the first one used, or null. */
    static void connect(PythonSettings settings, String engine) {
        boolean mayInstall = settings.allowInstalling();
        EngineException absent = failureOf(usersCommand(settings));
        if (absent == null) {
            return;
        }
        // A Python that was named is not passed over, unless the user has asked for an install.
        Optional<Path> own =
                mayInstall || settings.python().isEmpty()
                        ? own(settings, engine)
                        : Optional.empty();
        if (own.isEmpty()) {
            throw new EngineException(absent.getMessage() + " " + remedy(), absent.getCause());
        }
        EngineException broken = failureOf(serving(own.get().toString()));
        if (broken != null) {
            throw new EngineException(
                    broken.getMessage()
                            + " Delete "
                            + own.get().getParent().getParent()
                            + ", and run with -Dtrainbridge.install=true to have it made again.",
                    broken.getCause());
        }
    }

    /** Takes what a running Python has said of its environment. */
    static void addExtra(String extra, Reply environment) {
        if (environment.text("folder") == null) {
            return;
        }
        try {
            Extras.install(
                    extra,
                    (Boolean) environment.value("lacks"),
                    Path.of(environment.text("folder")),
                    Path.of(environment.text("python")),
                    (int) environment.number("minor"));
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
            throw Bridge.interrupted(e);
        }
    }

    /** Returns the command that the property, else the variable, else the PATH leads to. */
    static List<String> usersCommand(PythonSettings settings) {
        return settings.python().map(Startup::serving).orElse(List.of("trainbridge", "serve"));
    }

    private static List<String> serving(String python) {
        return List.of(python, "-m", "trainbridge", "serve");
    }

    private static Optional<Path> own(PythonSettings settings, String engine) {
        try {
            return Environment.python(settings, Bridge.version(), engine);
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
            throw Bridge.interrupted(e);
        }
    }

    /** Returns why the bridge could not be connected to this command, or null if it is. */
    private static EngineException failureOf(List<String> command) {
        ToChild child = null;
        try {
            child = new ToChild(command);
            Bridge.connect(child);
            child = null;
            return null;
        } catch (EngineException e) {
            if (Thread.currentThread().isInterrupted()) {
                throw e;
            }
            return e;
        } finally {
            if (child != null) {
                child.close();
            }
        }
    }

    private static String remedy() {
        return "To have this jar set up a Python environment of its own, once, run with"
                + " -Dtrainbridge.install=true or TRAINBRIDGE_INSTALL=true. That downloads PyTorch."
                + " Or run \"python3 -m pip install PATH\" with the source folder or the wheel of"
                + " trainbridge "
                + Bridge.version()
                + ", and put its trainbridge command on the PATH, or name that Python in"
                + " -Dtrainbridge.python or in TRAINBRIDGE_PYTHON.";
    }
}
