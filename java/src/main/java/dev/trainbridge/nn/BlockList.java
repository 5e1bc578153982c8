package dev.trainbridge.nn;

import dev.trainbridge.util.PairList;

/** Blocks by name, in order. Not thread-safe. */
public class BlockList extends PairList<String, Block> {
    public BlockList() {}
}
