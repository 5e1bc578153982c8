package dev.trainbridge.djl;

import ai.djl.MalformedModelException;
import ai.djl.Model;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Block;
import ai.djl.nn.ParameterList;
import ai.djl.util.PairList;
import dev.trainbridge.internal.ops.RecurrentOrder;
import dev.trainbridge.internal.params.ParamsFile;
import dev.trainbridge.internal.params.Provenance;
import java.io.IOException;
import java.io.InputStream;
import java.io.StreamCorruptedException;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/** What a model's {@code .params} files have beyond DJL's: the order of their recurrent layers. */
final class ParamsFiles {
    private ParamsFiles() {}

    static void write(Path file, String name, Model model, PairList<String, Shape> inputs)
            throws IOException {
        ParamsFile.Header header =
                new ParamsFile.Header(
                        name,
                        DjlNetwork.orderOf(model),
                        model.getDataType().name(),
                        inputs.keys().stream().map(key -> Objects.toString(key, "")).toList(),
                        List.of(Across.ours(inputs.values().toArray(Shape[]::new))),
                        model.getProperties());
        ParamsFile.write(file, header, model.getBlock()::saveParameters);
    }

    /** Leaves the stream, which must support marks, where it was. */
    static RecurrentOrder orderOf(InputStream stream, Block block, Map<String, ?> options)
            throws IOException, MalformedModelException {
        try {
            return Provenance.orderOf(
                    ParamsFile.peekName(stream), block.getParameters().keys(), options);
        } catch (StreamCorruptedException e) {
            throw new MalformedModelException(
                    "That is not a .params file that DJL's Model.save has written.", e);
        } catch (Provenance.AmbiguousException e) {
            throw new MalformedModelException(e.getMessage(), e);
        }
    }

    /** Brings what has just been loaded into the order of the model's engine. */
    static void rearrange(Model model, RecurrentOrder stored) {
        ParameterList parameters = model.getBlock().getParameters();
        Faults.run(
                () ->
                        stored.rearrange(
                                DjlNetwork.orderOf(model),
                                parameters.keys(),
                                name -> Across.ours(parameters.get(name).getArray())));
    }
}
