import numpy as np
import pytest

from xcheck.engine.measure import distance, gaps, is_broken, norm, relative, typical


def test_a_complex_number_has_two_parts():
    assert norm(np.array([3 + 4j])) == 5
    assert distance(np.array([1 + 1j]), np.array([1 - 1j])) == 2
    assert is_broken(np.array([complex(0, np.nan)]))


def test_whole_numbers_are_exact_beyond_what_a_float_holds():
    nanoseconds = np.array([1_700_000_000_000_000_000])
    assert distance(nanoseconds, nanoseconds + 1) == 1
    assert relative(nanoseconds, nanoseconds + 1) == 1 / 256
    assert distance(np.array([3], np.uint8), np.array([5], np.uint8)) == 2


def test_fills_of_other_sizes_are_alike_and_large_values_are_not():
    expected, actual = np.array([-1e9, -1.7e9, np.nan, 1.0]), np.array([-np.inf, -1.8e9, np.nan, np.nan])
    assert gaps(expected, actual).tolist() == [0, 1e8, 0, np.inf]


@pytest.mark.parametrize("other", [-1e9, 1e10, np.inf, np.nan, 0.0])
def test_the_typical_size_ignores_fills(other):
    values = np.random.default_rng(0).standard_normal((300, 100))
    values[:, 20:] = other
    assert 0.3 < typical(values) < 3
