import java.util.List;

/** Runs the programs that take ENGINE DEVICES on each of these numbers of devices, in one JVM. */
public final class Shared {
    public static void main(String[] args) throws Exception {
        for (String devices : args) {
            for (String program :
                    List.of(
                            "Optimizers",
                            "ResidualConv",
                            "OwnBlockAndLoss",
                            "WideRegression",
                            "HandLoop")) {
                Class.forName(program)
                        .getMethod("main", String[].class)
                        .invoke(null, (Object) new String[] {"Trainbridge", devices});
            }
            String engine = System.setProperty("trainbridge.engine", "PyTorch"); // MXNet copies.
            Views.main(new String[0]);
            System.setProperty("trainbridge.engine", engine);
        }
        LiveState.main(new String[0]); // It ends the JVM, with 0 if all is right.
    }
}
