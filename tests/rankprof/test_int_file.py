import random

import pytest

from rankprof.int_file import IntFile


@pytest.mark.parametrize("seed", range(5))
def test_it_reads_as_a_list_whatever_has_been_written(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "values"
    column, expected, stored = IntFile(path), [], 0
    for _ in range(200):
        values = [rng.randrange(-(2**63), 2**63) for _ in range(rng.randrange(5))]
        column.extend(values)
        expected += values
        if rng.random() < 0.4:
            column.flush()
            stored = len(expected)
        elif rng.random() < 0.1:  # a merge goes on from an earlier turn's end
            stored = rng.randint(0, stored)
            column, expected = IntFile(path, stored), expected[:stored]
        part = slice(rng.randrange(len(expected) + 3), rng.randrange(len(expected) + 3))
        assert (len(column), list(column[part]), list(column[:])) == (len(expected), expected[part], expected)


def test_a_refused_write_loses_nothing_and_a_short_file_is_an_error(tmp_path):
    path = tmp_path / "folder" / "values"
    column = IntFile(path)
    column.extend([1, 2, 3])
    with pytest.raises(FileNotFoundError):
        column.flush()
    path.parent.mkdir()
    column.flush()
    assert list(IntFile(path, 3)[:]) == [1, 2, 3]
    with pytest.raises(OSError, match="cut short"):
        IntFile(path, 4)[:]
