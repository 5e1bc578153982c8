/** Runs the named programs, which take ENGINE DEVICES, on two devices of each engine. */
public final class EachProgram {
    public static void main(String[] args) throws Exception {
        for (String engine : new String[] {"PyTorch", "MXNet"}) {
            for (String program : args) {
                String[] passed = {engine, "2"};
                Class.forName(program)
                        .getMethod("main", String[].class)
                        .invoke(null, (Object) passed);
            }
        }
    }
}
