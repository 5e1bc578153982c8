package dev.trainbridge.training.hyperparameter;

import dev.trainbridge.internal.Json;
import dev.trainbridge.internal.array.Randomness;
import dev.trainbridge.internal.files.Urls;
import dev.trainbridge.internal.search.Reports;
import dev.trainbridge.training.TrainingResult;
import dev.trainbridge.translate.TranslateException;
import java.io.IOException;
import java.io.ObjectInputStream;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;

/** The program of one trial's JVM. Its arguments are the trial's folder and two pipes. */
final class TrialMain {
    private TrialMain() {}

    public static void main(String[] args) throws IOException {
        Path folder = Path.of(args[0]);
        Map<String, ?> outcome;
        try (ObjectInputStream in =
                        new ObjectInputStream(Files.newInputStream(folder.resolve("search.ser")));
                Reports reports = new Reports(args[1], args[2])) {
            Randomness.seed((Long) read(folder, "trial.json").get("seed"));
            TrainingResult result = ((EasyHpo) in.readObject()).runTrial(folder, reports);
            outcome = Map.of("epoch", result.getEpoch(), "evaluations", result.getEvaluations());
        } catch (IOException | ClassNotFoundException | TranslateException | RuntimeException e) {
            StringWriter trace = new StringWriter();
            e.printStackTrace(new PrintWriter(trace));
            System.err.print(Urls.withoutPasswords(trace.toString()));
            outcome = Map.of("failure", Urls.withoutPasswords(e.toString()));
        }
        Files.writeString(folder.resolve("outcome.json"), Json.write(outcome));
        System.exit(0); // The program's own threads have nothing left to do.
    }

    static Map<?, ?> read(Path folder, String file) throws IOException {
        return (Map<?, ?>) Json.read(Files.readString(folder.resolve(file)));
    }
}
