import collections

from MaxText.data.permutation import shuffled


def test_orders_are_permutations_that_no_release_may_change():
    for count in (1, 2, 5, 64, 1000):
        assert sorted(shuffled(index, count, 7) for index in range(count)) == list(range(count))
    firsts = collections.Counter(shuffled(0, 10, key * 0x9E3779B97F4A7C15 % 2**64) for key in range(5000))
    assert min(firsts.values()) > 420
    assert [shuffled(index, 1000, 7) for index in range(5)] == [961, 18, 968, 939, 506]
