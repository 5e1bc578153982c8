package dev.trainbridge;

import static org.junit.jupiter.api.Assertions.assertEquals;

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

/** What has been public stays so. A line of the record may be added, and never changed. */
class PublicApiTest {
    private static final Path RECORD = Path.of("java/src/test/public-api.txt");

    @Test
    void noPublicMemberHasGoneAndNoneHasComeUnrecorded() throws Exception {
        Set<String> current = new TreeSet<>();
        for (Class<?> type : publicClasses()) {
            String name = type.getName().replace("dev.trainbridge.", "");
            current.add(name);
            members(type)
                    .filter(member -> member.getDeclaringClass() == type)
                    .forEach(member -> current.add(name + " " + signature(member)));
        }
        Set<String> gone = new TreeSet<>(Files.readAllLines(RECORD));
        Set<String> come = new TreeSet<>(current);
        come.removeAll(gone);
        gone.removeAll(current);
        assertEquals("", String.join("\n", gone), "These would break users' programs");
        assertEquals("", String.join("\n", come), "Add these to " + RECORD + ", or hide them");
    }

    static Stream<Member> members(Class<?> type) {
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

    static String signature(Member member) {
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

    static List<Class<?>> publicClasses() throws Exception {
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
