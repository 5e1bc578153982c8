package dev.trainbridge.internal.array;

import java.util.HashSet;
import java.util.List;
import java.util.Set;
import java.util.function.UnaryOperator;
import java.util.stream.Collectors;
import java.util.stream.Stream;

/** The kinds of term that a node adds up, and what arithmetic makes of them. */
record Terms(Set<Term> all) {
    static final Terms ZERO = new Terms(Set.of());
    static final Terms FIXED = of(new Term(true, null, false));
    static final Terms PLAIN = of(Term.PLAIN);
    static final Terms UNKNOWN = of(Term.UNKNOWN);

    /**
     * A sum over rows, or what is yet to be summed.
     *
     * @param isFixed whether it is the same for any rows, but for its divisor
     * @param divisor null if it has none
     * @param isScaled whether one of Java's numbers multiplies it
     */
    record Term(boolean isFixed, Divisor divisor, boolean isScaled) {
        static final Term PLAIN = new Term(false, null, false);
        static final Term UNKNOWN = new Term(false, new Divisor(null, null, -1), false);

        /** The product of two sums over rows is no such sum. */
        private Term times(Term other, boolean areSummed) {
            boolean areOfRows = areSummed && !isFixed && !other.isFixed;
            if (areOfRows || divisor != null && other.divisor != null) {
                return UNKNOWN;
            }
            Divisor either = divisor == null ? other.divisor : divisor;
            return new Term(isFixed && other.isFixed, either, isScaled || other.isScaled);
        }

        private boolean isOverANumber() {
            Node by = divisor == null ? null : divisor.raised();
            return divisor == Divisor.ROWS || by != null && by.scalar != null;
        }
    }

    boolean isZero() {
        return all.isEmpty();
    }

    /** Returns those that change with the rows. */
    List<Term> ofRows() {
        return all.stream().filter(term -> !term.isFixed || term.divisor != null).toList();
    }

    boolean areUndivided() {
        return all.stream().allMatch(term -> term.divisor == null);
    }

    /** Tells whether all are sums over rows, with this divisor or with none for null. */
    boolean areSumsOver(Divisor divisor) {
        return !isZero() && all.stream().allMatch(term -> !term.isFixed && term.divisor == divisor);
    }

    Terms plus(Terms other) {
        Set<Term> both = new HashSet<>(all);
        both.addAll(other.all);
        return new Terms(both);
    }

    Terms times(Terms other, boolean areSummed) {
        return of(all.stream().flatMap(x -> other.all.stream().map(y -> x.times(y, areSummed))));
    }

    Terms timesAConstant() {
        return each(term -> new Term(term.isFixed, term.divisor, true));
    }

    /** That makes a mean a sum. */
    Terms timesTheRows() {
        return each(term -> term.isFixed ? term : term.isOverANumber() ? Term.PLAIN : Term.UNKNOWN);
    }

    Terms over(Divisor count) {
        return each(x -> x.divisor == null ? new Term(x.isFixed, count, false) : Term.UNKNOWN);
    }

    Terms onEachRow() {
        return each(term -> new Term(false, term.divisor, term.isScaled));
    }

    Terms onlyMeans() {
        return of(all.stream().filter(term -> term.divisor != null));
    }

    private Terms each(UnaryOperator<Term> change) {
        return of(all.stream().map(change));
    }

    private static Terms of(Term term) {
        return new Terms(Set.of(term));
    }

    private static Terms of(Stream<Term> terms) {
        return new Terms(terms.collect(Collectors.toSet()));
    }
}
