package dev.trainbridge.internal;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;

/** The JSON of message headers. Like Python's, it takes NaN and the infinities for numbers. */
public final class Json {
    private final String text;
    private int position;

    private Json(String text) {
        this.text = text;
    }

    /** Writes maps, collections, arrays of int or long, strings, numbers, booleans and null. */
    public static String write(Object value) {
        // A StringBuilder here costs the optimising compiler over a second, which devices wait out.
        List<String> pieces = new ArrayList<>(64);
        append(pieces, value);
        return String.join("", pieces);
    }

    /** Reads maps, lists, strings, longs, doubles, booleans and null. */
    public static Object read(String text) {
        Json reader = new Json(text);
        Object value = reader.value();
        reader.skipSpace();
        if (reader.position < text.length()) {
            throw reader.malformed();
        }
        return value;
    }

    private static void append(List<String> out, Object value) {
        if (value == null || value instanceof Number || value instanceof Boolean) {
            out.add(String.valueOf(value));
        } else if (value instanceof String string) {
            appendString(out, string);
        } else if (value instanceof long[] longs) {
            out.add(Arrays.toString(longs));
        } else if (value instanceof int[] ints) {
            out.add(Arrays.toString(ints));
        } else if (value instanceof Collection<?> items) {
            String before = "[";
            for (Object item : items.toArray()) {
                out.add(before);
                append(out, item);
                before = ",";
            }
            out.add(items.isEmpty() ? "[]" : "]");
        } else if (value instanceof Map<?, ?> map) {
            String before = "{";
            for (Map.Entry<?, ?> entry : map.entrySet()) {
                out.add(before);
                appendString(out, entry.getKey().toString());
                out.add(":");
                append(out, entry.getValue());
                before = ",";
            }
            out.add(map.isEmpty() ? "{}" : "}");
        } else {
            throw new IllegalArgumentException(
                    "A "
                            + value.getClass().getName()
                            + " cannot be sent to Python. Use numbers, strings, booleans, lists and"
                            + " maps.");
        }
    }

    private static void appendString(List<String> out, String string) {
        out.add("\"");
        int start = 0;
        for (int i = 0; i < string.length(); i++) {
            char c = string.charAt(i);
            if (c == '"' || c == '\\' || c < ' ' || c > '~') {
                out.add(string.substring(start, i));
                boolean isPrintable = c == '"' || c == '\\';
                out.add(isPrintable ? "\\" + c : String.format(Locale.ROOT, "\\u%04x", (int) c));
                start = i + 1;
            }
        }
        out.add(string.substring(start));
        out.add("\"");
    }

    private Object value() {
        if (accept('{')) {
            Map<String, Object> map = new LinkedHashMap<>();
            for (boolean more = !accept('}'); more; more = goesOn('}')) {
                expect('"');
                String key = string();
                expect(':');
                map.put(key, value());
            }
            return map;
        }
        if (accept('[')) {
            List<Object> list = new ArrayList<>();
            for (boolean more = !accept(']'); more; more = goesOn(']')) {
                list.add(value());
            }
            return list;
        }
        return accept('"') ? string() : word();
    }

    private boolean goesOn(char closing) {
        if (accept(closing)) {
            return false;
        }
        expect(',');
        return true;
    }

    private String string() {
        StringBuilder out = new StringBuilder();
        for (char c = next(); c != '"'; c = next()) {
            out.append(c == '\\' ? escaped() : c);
        }
        return out.toString();
    }

    private char escaped() {
        char c = next();
        if (c == 'u') {
            return (char)
                    Integer.parseInt(new String(new char[] {next(), next(), next(), next()}), 16);
        }
        int control = "bfnrt".indexOf(c);
        return control < 0 ? c : "\b\f\n\r\t".charAt(control);
    }

    private Object word() {
        int start = position;
        boolean isWhole = true;
        for (; position < text.length(); position++) {
            char c = text.charAt(position);
            if (c == ',' || c == ']' || c == '}' || c == ' ') {
                break;
            }
            isWhole &= c == '-' || c >= '0' && c <= '9';
        }
        String word = text.substring(start, position);
        return switch (word) {
            case "null" -> null;
            case "true" -> true;
            case "false" -> false;
            default -> isWhole ? (Object) Long.valueOf(word) : (Object) Double.valueOf(word);
        };
    }

    private char next() {
        if (position == text.length()) {
            throw malformed();
        }
        return text.charAt(position++);
    }

    private boolean accept(char c) {
        skipSpace();
        boolean found = position < text.length() && text.charAt(position) == c;
        position += found ? 1 : 0;
        return found;
    }

    private void expect(char c) {
        if (!accept(c)) {
            throw malformed();
        }
    }

    private void skipSpace() {
        while (position < text.length() && Character.isWhitespace(text.charAt(position))) {
            position++;
        }
    }

    private IllegalArgumentException malformed() {
        return new IllegalArgumentException("Malformed JSON at character " + position + ".");
    }
}
