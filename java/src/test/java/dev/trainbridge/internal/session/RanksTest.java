package dev.trainbridge.internal.session;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;

import dev.trainbridge.internal.remote.RemoteWorld;
import java.util.List;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import java.util.stream.LongStream;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

class RanksTest {
    @ParameterizedTest
    @CsvSource({"7, 2, 4 3", "11, 3, 4 4 3", "10, 4, 3 3 2 2", "5, 4, 3 2 0 0", "1, 2, 1 0"})
    void theFirstRanksTakeTheSpareRowsAsInPython(int rows, int size, String expected) {
        long[] all = LongStream.range(0, rows).toArray();
        List<long[]> parts =
                IntStream.range(0, size)
                        .mapToObj(rank -> new Ranks(new RemoteWorld(0, rank, size)).ownPart(all))
                        .toList();
        assertEquals(
                expected,
                parts.stream().map(part -> "" + part.length).collect(Collectors.joining(" ")));
        assertArrayEquals(all, parts.stream().flatMapToLong(LongStream::of).toArray());
    }
}
