package dev.trainbridge;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.lang.reflect.Field;
import java.lang.reflect.Member;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.nio.file.FileSystem;
import java.nio.file.FileSystems;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.Set;
import java.util.TreeSet;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;

/** Every public member of ours has DJL's signature, or is one of a few additions. */
class DjlSignaturesTest {
    private static final Set<String> ADDITIONS =
            Set.of(
                    // Ours alone.
                    "Block.fromPython(String): Block",
                    "Block.fromPython(String, Map): Block",
                    "DefaultTrainingConfig.optSkipNonFinite(boolean): DefaultTrainingConfig",
                    "DefaultTrainingConfig.optStrictGradients(boolean): DefaultTrainingConfig",
                    "DefaultTrainingConfig.optClipGradNorm(float): DefaultTrainingConfig",
                    "DefaultTrainingConfig.optPrecision(String): DefaultTrainingConfig",
                    "EasyTrain.fit(Trainer, int, Dataset, Dataset, Path, int): void",
                    "Trainer.export(Path, NDList): void",
                    "Trainer.load(Path): void",
                    "Trainer.loadWeights(Path): void",
                    "Trainer.save(Path): void",
                    "EasyHpo.gpusPerTest(): Double",
                    "EasyHpo.numParallelTests(): Integer",
                    "EasyHpo.storage(): Path",
                    "Trainer.getSkippedSteps(): int",
                    "TensorBoardListener",
                    "CheckpointException",
                    "DataException",
                    "DeviceException",
                    "GradientException",
                    "WorkerException",
                    // Base classes of what DJL writes twice.
                    "AdamBuilder",
                    "IdxDataset",
                    "IdxDataset$IdxBuilder",
                    // Narrower than DJL's.
                    "Adam$Builder.optLearningRateTracker(Tracker): Builder",
                    "AdamW$Builder.optLearningRateTracker(Tracker): Builder",
                    "Sgd$Builder.setLearningRateTracker(Tracker): Builder",
                    "NDManager.ret(NDArray): NDArray",
                    "NDManager.ret(NDList): NDList",
                    "NDManager.subManagerOf(NDArray): NDManager",
                    "NDManager.subManagerOf(NDList): NDManager",
                    "TrainingListener$BatchData.new(Batch)");

    @Test
    void whatIsPublicIsDjlsOrAListedAddition() throws Exception {
        Set<String> found = new TreeSet<>();
        List<Class<?>> classes = publicClasses();
        assertTrue(classes.size() > 100);
        for (Class<?> ours : classes) {
            String name = ours.getName().substring(ours.getPackageName().length() + 1);
            Class<?> theirs = inDjl(ours);
            if (theirs == null) {
                found.add(name);
                continue;
            }
            Set<String> signatures =
                    members(theirs).map(DjlSignaturesTest::signature).collect(Collectors.toSet());
            members(ours)
                    .filter(
                            member ->
                                    member.getDeclaringClass() == ours
                                            || inDjl(member.getDeclaringClass()) == null
                                                    && member.getDeclaringClass()
                                                            .getName()
                                                            .startsWith("dev."))
                    .filter(member -> !signatures.contains(signature(member)))
                    .forEach(member -> found.add(name + "." + signature(member)));
        }
        assertEquals(String.join("\n", new TreeSet<>(ADDITIONS)), String.join("\n", found));
    }

    private static Class<?> inDjl(Class<?> ours) {
        try {
            return Class.forName(
                    ours.getName().replace("dev.trainbridge", "ai.djl"),
                    false,
                    ours.getClassLoader());
        } catch (ClassNotFoundException e) {
            return null;
        }
    }

    private static Stream<Member> members(Class<?> type) {
        Stream<Member> inherited =
                Stream.<Class<?>>iterate(type, Objects::nonNull, Class::getSuperclass)
                        .flatMap(
                                c ->
                                        Stream.concat(
                                                Stream.of(c.getDeclaredMethods()),
                                                Stream.of(c.getDeclaredFields())));
        return Stream.of(
                        inherited,
                        Stream.of(type.getMethods()),
                        Stream.of(type.getDeclaredConstructors()))
                .<Member>flatMap(members -> members)
                .filter(member -> !member.isSynthetic())
                .filter(
                        member ->
                                (member.getModifiers() & (Modifier.PUBLIC | Modifier.PROTECTED))
                                        != 0);
    }

    private static String signature(Member member) {
        if (member instanceof Field field) {
            return field.getName() + ": " + field.getType().getSimpleName();
        }
        String parameters =
                Stream.of(((java.lang.reflect.Executable) member).getParameterTypes())
                        .map(Class::getSimpleName)
                        .collect(Collectors.joining(", ", "(", ")"));
        if (!(member instanceof Method method)) {
            return "new" + parameters;
        }
        // A builder that returns itself does so through whichever base class declares the setter.
        return method.getName()
                + parameters
                + ": "
                + method.getReturnType().getSimpleName().replaceAll("\\w+Builder", "Builder");
    }

    private static List<Class<?>> publicClasses() throws Exception {
        Path source =
                Path.of(Model.class.getProtectionDomain().getCodeSource().getLocation().toURI());
        List<Class<?>> classes = new ArrayList<>();
        try (FileSystem jar =
                Files.isDirectory(source) ? null : FileSystems.newFileSystem(source)) {
            Path root = jar == null ? source : jar.getPath("/");
            try (Stream<Path> files = Files.walk(root)) {
                for (Path file : files.toList()) {
                    String name = root.relativize(file).toString().replace('/', '.');
                    if (name.matches("dev\\.trainbridge\\.(?!internal|demo).*\\.class")) {
                        classes.add(Class.forName(name.replaceAll("\\.class$", "")));
                    }
                }
            }
        }
        return classes.stream().filter(type -> Modifier.isPublic(type.getModifiers())).toList();
    }
}
