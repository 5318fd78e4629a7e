"""Which node owns each index of a data set. Every process works that out alone, and gets the same."""

import numpy
from numpy.typing import NDArray

Numbers = NDArray[numpy.uint64]


def owners_of(indices: NDArray[numpy.integer], count: int) -> NDArray[numpy.int64]:
    """A number below `count` for each, evenly. With one more, only the indices that go to that one change owner.

    This is a consistent hash of constant cost, after FlipHash (Masson and Lee, arXiv 2402.17549).
    """
    keys = _mixed(indices.astype(numpy.uint64), 0)
    power = 1 << (count - 1).bit_length()
    owners = _below_power_of_two(keys, power)
    unplaced = numpy.flatnonzero(owners >= count)
    draw = 0
    while len(unplaced):
        draw += 1
        drawn = _mixed(keys[unplaced], power * 1024 + draw) & numpy.uint64(power - 1)
        is_low = drawn < power // 2
        drawn[is_low] = _below_power_of_two(keys[unplaced[is_low]], power // 2)
        owners[unplaced] = drawn
        unplaced = unplaced[drawn >= count]
    return owners.astype(numpy.int64)


def _below_power_of_two(keys: Numbers, power: int) -> Numbers:
    """The highest bit says with which doubling an index last moved, and a hash for that doubling says where to."""
    highest_bits = numpy.array([(1 << number.bit_length()) >> 1 for number in range(power)], numpy.uint64)
    highest = highest_bits[(keys & numpy.uint64(power - 1)).astype(numpy.intp)]
    lower_bits = numpy.maximum(highest, 1) - numpy.uint64(1)
    owners: Numbers = highest | (_mixed(keys + highest, 1) & lower_bits)
    return owners


def _mixed(numbers: Numbers, seed: int) -> Numbers:
    """SplitMix64's finaliser."""
    mixed = numbers + numpy.uint64(0x9E3779B97F4A7C15 * (seed + 1) % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> numpy.uint64(shift)
        mixed *= numpy.uint64(factor)
    mixed ^= mixed >> numpy.uint64(31)
    return mixed
