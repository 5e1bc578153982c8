package dev.trainbridge.internal.install;

import dev.trainbridge.engine.EngineException;

import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;

/** Making one environment with venv, and filling it with pip or uv. */
record Packages(Interpreter base, Path folder, Path python, Path scratch) {
    private static final int TAIL_CHARACTERS = 2000;
    private static final long CRAMPED_BYTES = 20 << 20;
    private static final Pattern INDEX_SETTING =
            Pattern.compile("(?m)\\.(\\S*index\\S*|find-links|proxy|\\S*cert|constraint)=");
    private static final Pattern PROGRESS =
            Pattern.compile(
                    "\\s*(Downloading|Using cached|Processing|Installing|Resolved|Prepared"
                            + "|Installed|Still at work|WARNING: Retrying) (?!.*\\.metadata).*");
    private static final Pattern NO_ROOM =
            Pattern.compile("(?i)No space left|quota exceeded|not enough space");
    private static final Pattern NO_NETWORK =
            Pattern.compile(
                    "(?i)connection (broken|refused|reset)|ConnectionError|ProxyError|SSLError"
                            + "|timed out|Failed to fetch|error sending request"
                            + "|incomplete.download");
    private static final Pattern NO_WHEEL =
            Pattern.compile("No matching distribution|No solution found|ResolutionImpossible");

    void install(Path requirements) throws InterruptedException {
        makeEnvironment();
        add(requirements);
    }

    /** Installs into the environment that is there. */
    void add(Path requirements) throws InterruptedException {
        List<String> words = new ArrayList<>(installer());
        // Wheels alone, so that a missing one is an error at once, and not an hour of compiling.
        words.addAll(List.of("--only-binary", ":all:", "--requirement", requirements.toString()));
        require(run(words), "Mend that, and run again.");
    }

    /** Throws unless the package can be imported there. */
    void check() throws InterruptedException {
        require(
                run(List.of(python.toString(), "-I", "-m", "trainbridge", "--version")),
                "See that no setting of pip or uv sends packages elsewhere, or leaves some out.");
    }

    private void makeEnvironment() throws InterruptedException {
        Command made = run(List.of(base.path(), "-I", "-m", "venv", folder.toString()));
        if (!made.succeeded() && hasUv()) { // Debian's Python comes without pip.
            require(
                    run(
                            List.of(
                                    base.path(),
                                    "-I",
                                    "-m",
                                    "venv",
                                    "--without-pip",
                                    folder.toString())),
                    "Install Python's venv module.");
        } else {
            require(made, "Install Python's venv module: on Debian, apt install python3-venv.");
        }
    }

    /** uv reads none of pip's settings, and would pass by an index that the user has chosen. */
    private List<String> installer() throws InterruptedException {
        if (hasUv() && !INDEX_SETTING.matcher(run(pip("config", "list")).output()).find()) {
            return List.of("uv", "pip", "install", "--python", python.toString());
        }
        return pip("install", "--no-user", "--no-input", "--progress-bar", "off");
    }

    private static boolean hasUv() throws InterruptedException {
        return Command.run("uv", "--version").succeeded();
    }

    private List<String> pip(String... words) {
        List<String> command = new ArrayList<>(List.of(python.toString(), "-I", "-u", "-m", "pip"));
        command.addAll(List.of(words));
        return command;
    }

    private Command run(List<String> words) throws InterruptedException {
        // Downloads go beside the environment, since /tmp is often too small for them.
        return Command.run(
                words,
                Map.of("TMPDIR", scratch.toString()),
                line -> {
                    if (PROGRESS.matcher(line).matches()) {
                        Environment.say(line.strip());
                    }
                });
    }

    private void require(Command done, String otherwise) {
        if (!done.succeeded()) {
            String said = done.output();
            throw new EngineException(
                    "trainbridge could not set itself up. "
                            + diagnosis(said, otherwise)
                            + " The installer's last words:\n"
                            + said.substring(Math.max(0, said.length() - TAIL_CHARACTERS)));
        }
    }

    private String diagnosis(String said, String otherwise) {
        // venv does not say why it has failed.
        if (NO_ROOM.matcher(said).find() || folder.toFile().getUsableSpace() < CRAMPED_BYTES) {
            return "The disk is full: that of "
                    + folder
                    + ", or of the installer's own cache. Free some space, or name another disk in"
                    + " TRAINBRIDGE_CACHE.";
        }
        if (NO_NETWORK.matcher(said).find()) {
            return "The package index cannot be reached. Connect to the network, or name a proxy in"
                    + " HTTPS_PROXY, a mirror in PIP_INDEX_URL, or a folder of wheels in"
                    + " PIP_FIND_LINKS with PIP_NO_INDEX=1.";
        }
        if (NO_WHEEL.matcher(said).find()) {
            return "The index lacks a wheel for this machine and "
                    + base
                    + ". Name another index in PIP_INDEX_URL, or another Python in"
                    + " TRAINBRIDGE_PYTHON.";
        }
        return otherwise;
    }
}
