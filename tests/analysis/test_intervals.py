from hypothesis import given
from hypothesis import strategies as st
from records import row

from rankprof.analysis.tables.intervals import Coverage, covered_apart_from_ns, covered_ns

intervals = st.lists(st.tuples(st.integers(-20, 40), st.integers(0, 20)), max_size=6)


def as_rows(pairs):
    return [row("span", None, start, length) for start, length in pairs]


def ticks(pairs):
    return {tick for start, length in pairs for tick in range(start, start + length)}


@given(intervals, intervals)
def test_unions_and_differences_match_counting_ticks(ours, theirs):
    assert covered_ns(as_rows(ours)) == len(ticks(ours))
    assert covered_apart_from_ns(as_rows(ours), as_rows(theirs)) == len(ticks(ours) - ticks(theirs))
    for start, length in theirs:
        assert Coverage(as_rows(ours)).within_ns(start, start + length) == len(ticks(ours) & ticks([(start, length)]))


def test_one_unknown_interval_makes_the_union_unknown():
    assert covered_ns(as_rows([(0, 5), (9, None)])) is None
