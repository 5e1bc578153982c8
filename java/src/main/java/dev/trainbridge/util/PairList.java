package dev.trainbridge.util;

import java.util.ArrayList;
import java.util.Iterator;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import java.util.stream.Stream;

/** Pairs in order, whose keys may repeat. Not thread-safe. */
public class PairList<K, V> implements Iterable<Pair<K, V>> {
    private final List<Pair<K, V>> pairs = new ArrayList<>();

    public PairList() {}

    public PairList(List<K> keys, List<V> values) {
        if (keys.size() != values.size()) {
            throw new IllegalArgumentException(
                    keys.size() + " keys cannot pair with " + values.size() + " values.");
        }
        for (int i = 0; i < keys.size(); i++) {
            pairs.add(new Pair<>(keys.get(i), values.get(i)));
        }
    }

    public PairList(Map<K, V> map) {
        map.forEach((key, value) -> pairs.add(new Pair<>(key, value)));
    }

    public void add(K key, V value) {
        add(new Pair<>(key, value));
    }

    public void add(Pair<K, V> pair) {
        pairs.add(pair);
    }

    public void addAll(PairList<K, V> other) {
        pairs.addAll(other.pairs);
    }

    /** Removes the pair at an index, and returns its value. */
    public V remove(int index) {
        return pairs.remove(index).getValue();
    }

    public int size() {
        return pairs.size();
    }

    public boolean isEmpty() {
        return pairs.isEmpty();
    }

    public Pair<K, V> get(int index) {
        return pairs.get(index);
    }

    /** Returns the first value with this key, or null. */
    public V get(K key) {
        int index = indexOf(key);
        return index < 0 ? null : valueAt(index);
    }

    public int indexOf(K key) {
        return keys().indexOf(key);
    }

    public boolean contains(K key) {
        return indexOf(key) >= 0;
    }

    public K keyAt(int index) {
        return get(index).getKey();
    }

    public V valueAt(int index) {
        return get(index).getValue();
    }

    public List<K> keys() {
        return stream().map(Pair::getKey).collect(Collectors.toList());
    }

    public List<V> values() {
        List<V> values = new ArrayList<>(size());
        for (Pair<K, V> pair : this) {
            values.add(pair.getValue());
        }
        return values;
    }

    /** Returns the pairs in order, with the first value of a key that repeats. */
    public Map<K, V> toMap() {
        Map<K, V> map = new LinkedHashMap<>();
        forEach(pair -> map.putIfAbsent(pair.getKey(), pair.getValue()));
        return map;
    }

    public Stream<Pair<K, V>> stream() {
        return pairs.stream();
    }

    @Override
    public Iterator<Pair<K, V>> iterator() {
        return pairs.iterator();
    }
}
