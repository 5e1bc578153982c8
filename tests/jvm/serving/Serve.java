import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.Shape;
import ai.djl.translate.NoopTranslator;
import java.nio.file.Path;
import java.util.Arrays;

/** Stock DJL, with nothing of ours, predicts from the export of LongRun in a folder. */
public final class Serve {
    public static void main(String[] args) throws Exception {
        float[] values = new float[30 * 12];
        for (int i = 0; i < values.length; i++) {
            values[i] = (float) Math.sin(i);
        }
        try (Model model = Model.newInstance("model", "OnnxRuntime")) {
            model.load(Path.of(args[0]));
            NDArray x = model.getNDManager().create(values, new Shape(30, 2, 6));
            NDList outputs = model.newPredictor(new NoopTranslator()).predict(new NDList(x));
            System.out.println(Arrays.toString(outputs.head().toFloatArray()));
        }
    }
}
