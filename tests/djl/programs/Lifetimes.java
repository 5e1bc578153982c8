import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.translate.NoopTranslator;
import dev.trainbridge.djl.Trainbridge;
import java.io.File;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.TimeUnit;

/** Deploys an application as a server would, and says what becomes of its Python. */
public final class Lifetimes implements Callable<Object> {
    public static void main(String[] args) throws Exception {
        List<URL> jars = new ArrayList<>();
        for (String entry : System.getProperty("java.class.path").split(File.pathSeparator)) {
            jars.add(Path.of(entry).toUri().toURL());
        }
        ClassLoader platform = ClassLoader.getPlatformClassLoader();
        ProcessHandle child;
        try (var loader = new URLClassLoader(jars.toArray(URL[]::new), platform)) {
            Thread.currentThread().setContextClassLoader(loader);
            ((Callable<?>) loader.loadClass("Lifetimes").getConstructor().newInstance()).call();
            child = child();
        }
        child.onExit().get(30, TimeUnit.SECONDS);
        System.out.println("it ends with its application");
    }

    @Override
    public Object call() throws Exception {
        ProcessHandle child;
        try (Model model = model()) {
            float before = predict(model);
            NDArray unread = model.getNDManager().ones(new Shape(2)).exp();
            unread.sum().getFloat();
            child = child();
            child.destroyForcibly();
            child.onExit().get();
            System.out.println("it serves after a crash: " + (predict(model) == before));
            try {
                unread.toFloatArray();
            } catch (RuntimeException lost) {
                System.out.println(lost.getMessage());
            }
            child = child();
        }
        child.onExit().get(30, TimeUnit.SECONDS);
        System.out.println("it ends with the last model");
        return predict(model()); // This one is never closed.
    }

    private static Model model() {
        Model model = Model.newInstance("served");
        model.setBlock(
                new SequentialBlock()
                        .add(Trainbridge.fromPython("djl_models:tracked", Map.of()))
                        .add(Linear.builder().setUnits(1).build()));
        model.getBlock().initialize(model.getNDManager(), DataType.FLOAT32, new Shape(1, 4));
        return model;
    }

    private static float predict(Model model) throws Exception {
        try (var predictor = model.newPredictor(new NoopTranslator())) {
            NDList row = new NDList(model.getNDManager().ones(new Shape(1, 4)));
            return predictor.predict(row).head().getFloat();
        }
    }

    private static ProcessHandle child() {
        return ProcessHandle.current().children().findFirst().orElseThrow();
    }
}
