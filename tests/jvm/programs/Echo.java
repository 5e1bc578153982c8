import dev.trainbridge.Device;

/** Prints what the launcher passed on. */
public final class Echo {
    public static void main(String[] args) {
        boolean smallHeap = Runtime.getRuntime().maxMemory() <= 100 << 20;
        System.out.println(
                String.join("|", args)
                        + " "
                        + System.getProperty("word")
                        + " "
                        + smallHeap
                        + " "
                        + Device.gpu());
    }
}
