package dev.trainbridge.internal.bridge;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotSame;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;

import dev.trainbridge.Model;
import dev.trainbridge.Rig;
import dev.trainbridge.engine.EngineException;
import dev.trainbridge.internal.Json;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

class BridgeTest {
    @Test
    void jsonKeepsAwkwardValues() {
        Map<String, Object> value =
                Map.of(
                        "q\"\\\n\u00e9",
                        Arrays.asList(
                                null,
                                true,
                                -3L,
                                1.5e-30,
                                Double.NaN,
                                Double.NEGATIVE_INFINITY,
                                Map.of(),
                                List.of()));
        assertEquals(value, Json.read(Json.write(value)));
        assertEquals(Map.of("a", List.of("\t/", 2L)), Json.read(" {\"a\": [\"\\t\\/\", 2]} "));
    }

    @ParameterizedTest
    @ValueSource(strings = {"", "{", "[1,", "[1] 2", "\"open", "{1: 2}", "nope"})
    void malformedJsonIsRefused(String text) {
        assertThrows(IllegalArgumentException.class, () -> Json.read(text));
    }

    @Test
    void aReleasedBufferIsUsedAgainInNativeOrder() {
        ByteBuffer first = Buffers.acquire(77_001);
        Buffers.release(first);
        assertSame(first, Buffers.acquire(77_002));
        assertNotSame(first, Buffers.acquire(77_002));
        assertEquals(ByteOrder.nativeOrder(), Buffers.view(first, 8).order());
    }

    @Test
    void anUnknownEngineIsNamed() {
        Rig.assertRefused(
                EngineException.class,
                "no engine called \"TensorFlow\"",
                () -> Model.newInstance("m", "TensorFlow"));
    }

    @Test
    void aKeyThatAReplyLacksIsAnError() {
        Reply reply = new Reply(Map.of("steps", 1L), List.of());
        Rig.assertRefused(EngineException.class, "lacks \"totals\"", () -> reply.list("totals"));
    }

    @Test
    void onlyTheTypedClientsCallPython() throws IOException {
        try (Stream<Path> files = Files.walk(Path.of("java/src/main/java"))) {
            Set<String> folders = new TreeSet<>();
            for (Path file : files.filter(Files::isRegularFile).toList()) {
                if (Pattern.compile("Bridge\\s*(\\.|::)\\s*(call|open)")
                        .matcher(Files.readString(file))
                        .find()) {
                    folders.add(file.getParent().getFileName().toString());
                }
            }
            assertEquals(Set.of("remote"), folders);
        }
    }
}
