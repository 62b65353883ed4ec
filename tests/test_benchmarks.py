from benchmarks.clock import busy_time


def test_the_clock_counts_neither_gaps_nor_overlaps():
    assert busy_time([(20, 23), (0, 10), (6, 12), (7, 8)]) == 15
