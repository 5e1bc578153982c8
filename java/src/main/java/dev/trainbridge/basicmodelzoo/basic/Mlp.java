package dev.trainbridge.basicmodelzoo.basic;

import dev.trainbridge.ndarray.NDList;
import dev.trainbridge.nn.Activation;
import dev.trainbridge.nn.Blocks;
import dev.trainbridge.nn.SequentialBlock;
import dev.trainbridge.nn.core.Linear;
import java.util.function.Function;
import java.util.stream.IntStream;

/** Linear layers with an activation between them, on flattened rows. */
public class Mlp extends SequentialBlock {
    public Mlp(int input, int output, int[] hidden) {
        this(input, output, hidden, Activation::relu);
    }

    @SuppressWarnings("this-escape")
    public Mlp(int input, int output, int[] hidden, Function<NDList, NDList> activation) {
        add(Blocks.batchFlattenBlock(input));
        IntStream.of(hidden)
                .forEach(units -> add(Linear.builder().setUnits(units).build()).add(activation));
        add(Linear.builder().setUnits(output).build());
    }
}
