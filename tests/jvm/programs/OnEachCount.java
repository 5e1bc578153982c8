/** Runs a program that takes ENGINE DEVICES on one to four devices, to start the JVM only once. */
public final class OnEachCount {
    public static void main(String[] args) throws Exception {
        for (int devices = 1; devices <= 4; devices++) {
            String[] passed = {args[1], Integer.toString(devices)};
            Class.forName(args[0]).getMethod("main", String[].class).invoke(null, (Object) passed);
        }
    }
}
