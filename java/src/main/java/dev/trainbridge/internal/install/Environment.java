package dev.trainbridge.internal.install;

import dev.trainbridge.engine.EngineException;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.channels.FileChannel;
import java.nio.channels.OverlappingFileLockException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.nio.file.StandardOpenOption;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Locale;
import java.util.Optional;
import java.util.SortedSet;
import java.util.UUID;
import java.util.regex.Pattern;
import java.util.stream.Stream;

/**
 * The Python environment that this jar makes for itself, in the user's cache.
 *
 * <p>Each attempt has a folder of its own, and counts only once its receipt is there. So a pip that
 * has outlived a killed JVM can spoil nothing, and a finished environment is read with no lock.
 */
public final class Environment {
    static final String RECEIPT = "trainbridge-installed.txt"; // errors.py looks for it.

    private static final int NEWEST_PYTHON_FOR_MXNET = 12; // NumPy 1 has no later wheels.
    private static final int POLL_MILLISECONDS = 200;

    private final PythonSettings settings;
    private final CarriedPackage carried;
    private final boolean hasMxnet;
    private final String stem;
    private final SortedSet<String> extras;
    private final TorchBuild torch;
    private final List<String> requirements;
    private final Path home;

    private Environment(
            PythonSettings settings,
            CarriedPackage carried,
            String stem,
            SortedSet<String> extras,
            TorchBuild torch) {
        this.settings = settings;
        this.carried = carried;
        this.stem = stem;
        this.extras = extras;
        this.torch = torch;
        hasMxnet = hasMxnet(extras);
        boolean isNewest = torch.name().isEmpty();
        requirements = new ArrayList<>(carried.requirements(extras));
        if (!isNewest) {
            requirements.add(torch.requirement());
        }
        home = settings.cache().resolve(isNewest ? stem : stem + "-" + torch.name());
    }

    /**
     * Returns the Python of this version's environment, which it first makes if the user allows.
     *
     * @param engine the engine that the program begins with, or null
     */
    public static Optional<Path> python(PythonSettings settings, String version, String engine)
            throws InterruptedException {
        try {
            SortedSet<String> extras = settings.extras(engine);
            List<String> words = new ArrayList<>(extras);
            words.addAll(0, hasMxnet(extras) ? List.of(version) : List.of(version, "pytorch"));
            String stem = String.join("-", words);
            CarriedPackage carried = new CarriedPackage();
            return new Environment(settings, carried, stem, extras, TorchBuild.WITHOUT_GPUS)
                    .forThisMachine()
                    .python();
        } catch (IOException | UncheckedIOException e) {
            if (Thread.interrupted()) {
                throw new InterruptedException();
            }
            throw new EngineException(
                    "trainbridge could not set itself up, since it cannot write to "
                            + settings.cache()
                            + ": "
                            + e
                            + ". Free some space, or name another folder in TRAINBRIDGE_CACHE.",
                    e);
        }
    }

    static void say(String news) {
        System.err.println("trainbridge: " + news);
    }

    private static boolean hasMxnet(SortedSet<String> extras) {
        return extras.stream().anyMatch(extra -> extra.startsWith("mxnet"));
    }

    /** One cache may serve several machines, and a driver may be upgraded. */
    private Environment forThisMachine() throws IOException, InterruptedException {
        List<Environment> made = made();
        if (!settings.mayHaveCuda() || !settings.allowInstalling() && made.size() < 2) {
            return made.isEmpty() ? this : made.get(0);
        }
        String python =
                made.isEmpty()
                        ? base().path()
                        : pythonIn(made.get(0).finished().orElseThrow()).toString();
        Environment chosen = with(TorchBuild.choose(python, carried));
        boolean isWorthMaking =
                settings.allowInstalling() && chosen.torch.use() == TorchBuild.Use.SERVES_GPUS;
        return isWorthMaking || made.isEmpty() || chosen.finished().isPresent()
                ? chosen
                : made.get(0);
    }

    /** Returns the finished environments that differ from this one in their PyTorch at most. */
    private List<Environment> made() throws IOException {
        List<Environment> made = new ArrayList<>();
        if (!Files.isDirectory(settings.cache())) {
            return made;
        }
        String names = Pattern.quote(stem) + "(-cu\\d+)?";
        try (Stream<Path> entries = Files.list(settings.cache())) {
            for (Path entry : entries.sorted().toList()) {
                String name = entry.getFileName().toString();
                if (name.matches(names)) {
                    made.addAll(madeIn(entry, name.substring(stem.length()).replace("-", "")));
                }
            }
        }
        return made;
    }

    private List<Environment> madeIn(Path other, String build) throws IOException {
        for (Path folder : attemptsIn(other)) {
            if (isWhole(folder)) {
                List<String> receipt = Files.readAllLines(folder.resolve(RECEIPT));
                String last = receipt.isEmpty() ? "" : receipt.get(receipt.size() - 1);
                Environment found = with(new TorchBuild(build, last, 0, torch.use()));
                if (found.finished().isPresent()) {
                    return List.of(found);
                }
            }
        }
        return List.of();
    }

    private Environment with(TorchBuild other) {
        return new Environment(settings, carried, stem, extras, other);
    }

    private Interpreter base() throws InterruptedException {
        int newest = hasMxnet ? NEWEST_PYTHON_FOR_MXNET : carried.newestPython();
        return Interpreter.find(
                settings, carried.oldestPython(), Math.min(newest, torch.newestPython()));
    }

    private Optional<Path> python() throws IOException, InterruptedException {
        Optional<Path> folder = finished();
        if (folder.isEmpty() && !settings.allowInstalling()) {
            return folder;
        }
        if (folder.isEmpty() || !holdsThisBuild(folder.get())) {
            Files.createDirectories(home);
            try (FileChannel lock = openLock(home)) {
                await(lock, home);
                folder = Optional.of(finished().isPresent() ? finished().get() : make());
                putPackageIn(folder.get());
            }
        }
        return folder.map(this::pythonIn);
    }

    static FileChannel openLock(Path home) throws IOException {
        Path file = home.resolve("lock");
        return FileChannel.open(file, StandardOpenOption.CREATE, StandardOpenOption.WRITE);
    }

    static void await(FileChannel lock, Path home) throws IOException, InterruptedException {
        if (!acquire(lock)) {
            say("Waiting for another program, which is installing into " + home);
            while (!acquire(lock)) {
                Thread.sleep(POLL_MILLISECONDS);
            }
        }
    }

    private static boolean acquire(FileChannel lock) throws IOException {
        try {
            return lock.tryLock() != null;
        } catch (OverlappingFileLockException heldByAnotherClassLoader) {
            return false;
        }
    }

    private Optional<Path> finished() throws IOException {
        for (Path folder : attemptsIn(home)) {
            if (isWhole(folder)
                    && Files.readAllLines(folder.resolve(RECEIPT)).equals(requirements)) {
                return Optional.of(folder);
            }
        }
        return Optional.empty();
    }

    /** Its Python is a link, which leads nowhere once the user has removed that Python. */
    private boolean isWhole(Path folder) {
        return Files.exists(folder.resolve(RECEIPT)) && Files.exists(pythonIn(folder));
    }

    private static List<Path> attemptsIn(Path home) throws IOException {
        if (!Files.isDirectory(home)) {
            return List.of();
        }
        try (Stream<Path> entries = Files.list(home)) {
            return entries.filter(path -> path.getFileName().toString().matches("env-\\p{XDigit}+"))
                    .sorted()
                    .toList();
        }
    }

    private Path make() throws IOException, InterruptedException {
        if (extras.contains("onnx") && !torch.name().isEmpty()) {
            throw new EngineException(
                    "The extra onnx needs a newer PyTorch than this machine's driver and GPUs can"
                            + " use ("
                            + torch.requirement()
                            + "). Train without it, and export in a run with"
                            + " CUDA_VISIBLE_DEVICES set to nothing.");
        }
        Interpreter base = base();
        attemptsIn(home).stream().filter(folder -> !isWhole(folder)).forEach(Environment::delete);
        Path folder = home.resolve("env-" + UUID.randomUUID().toString().substring(0, 8));
        announce(base);
        try {
            Path scratch = Files.createDirectories(folder.resolve("tmp"));
            Path wanted = Files.write(folder.resolve("requirements.txt"), requirements);
            Packages packages = new Packages(base, folder, pythonIn(folder), scratch);
            packages.install(wanted);
            putPackageIn(folder);
            packages.check();
            delete(scratch);
            Files.move(wanted, folder.resolve(RECEIPT), StandardCopyOption.ATOMIC_MOVE);
        } finally {
            if (!isWhole(folder)) {
                delete(folder);
            }
        }
        say("Ready. Later runs use " + pythonIn(folder) + ", and need no network.");
        return folder;
    }

    /** No installer can tell the size before it has fetched everything, so these are PyPI's. */
    private void announce(Interpreter base) throws IOException {
        say("Setting up " + home + " with " + base + ". This happens once.");
        if (torch.use() == TorchBuild.Use.SERVES_NONE) {
            say(
                    "No PyTorch on PyPI can use this machine's driver and GPUs, so it will train"
                            + " on the CPU. Its \"-m trainbridge doctor\" says what would.");
        }
        say(
                String.format(
                        Locale.ROOT,
                        "It will fetch %s. From PyPI that is about %s, and %.1f GB are free.",
                        String.join(", ", requirements),
                        settings.mayHaveCuda()
                                ? "3 GB with CUDA's libraries, which takes up to 12 GB of disk"
                                : "0.3 GB, which takes up to 2 GB of disk",
                        Files.getFileStore(home).getUsableSpace() / 1e9));
    }

    private boolean holdsThisBuild(Path folder) throws IOException {
        Path pointer = sitePackages(folder).resolve("trainbridge.pth");
        return Files.exists(pointer) && Files.readString(pointer).strip().equals(buildName());
    }

    /** Each build has its own folder, so that a new one changes nothing under a running program. */
    private void putPackageIn(Path folder) throws IOException {
        if (holdsThisBuild(folder)) {
            return;
        }
        Path site = sitePackages(folder);
        if (!Files.exists(site.resolve(buildName()))) {
            Path draft = site.resolve("trainbridge-partial");
            delete(draft);
            carried.unpackInto(draft);
            Files.move(draft, site.resolve(buildName()), StandardCopyOption.ATOMIC_MOVE);
        }
        Path pointer = Files.writeString(site.resolve("trainbridge.partial"), buildName() + "\n");
        Files.move(pointer, site.resolve("trainbridge.pth"), StandardCopyOption.ATOMIC_MOVE);
    }

    private String buildName() {
        return "trainbridge-" + carried.checksum();
    }

    private Path sitePackages(Path folder) throws IOException {
        Path library = folder.resolve(settings.onWindows() ? "Lib" : "lib");
        try (Stream<Path> found =
                Files.find(library, 2, (path, attributes) -> path.endsWith("site-packages"))) {
            return found.findFirst().orElseThrow(() -> new IOException(library + " is empty"));
        }
    }

    private Path pythonIn(Path folder) {
        return folder.resolve(settings.onWindows() ? "Scripts/python.exe" : "bin/python");
    }

    /** Follows no link. What cannot be deleted now is left for the next install. */
    static void delete(Path folder) {
        try (Stream<Path> paths = Files.walk(folder)) {
            paths.sorted(Comparator.reverseOrder()).forEach(path -> path.toFile().delete());
        } catch (IOException | UncheckedIOException goneOrInUse) {
            return;
        }
    }
}
