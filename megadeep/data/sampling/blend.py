"""Which source each sample comes from, computed from the sample's number alone."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate


class Blend:
    """Deals samples to weighted sources by halving the list of sources and rounding each half's share.

    Each halving is off by at most half a sample over any prefix. So in any window of consecutive samples,
    each of n sources is within ceil(log2(n)) samples of its exact share.
    """

    def __init__(self, weights: Sequence[float | Fraction]) -> None:
        # Decimal, so that 0.7 : 0.3 and 7 : 3 are the same blend.
        exact = [Fraction(str(weight)) for weight in weights]
        total = sum(exact)
        self.shares = [weight / total for weight in exact]
        scale = math.lcm(*(share.denominator for share in self.shares))
        self._weight_before = [0, *accumulate(int(share * scale) for share in self.shares)]

    def locate(self, number: int) -> tuple[int, int]:
        """The source of sample `number`, and how many samples that source gave before it."""
        first, stop = 0, len(self.shares)
        while stop - first > 1:
            middle = (first + stop) // 2
            in_first_half = self._in_first_half(number, first, stop)
            if self._in_first_half(number + 1, first, stop) > in_first_half:
                number, stop = in_first_half, middle
            else:
                number, first = number - in_first_half, middle
        return first, number

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` samples each source gives."""
        return self._counts(samples, 0, len(self.shares)) if self.shares else []

    def _counts(self, samples: int, first: int, stop: int) -> list[int]:
        if stop - first == 1:
            return [samples]
        middle = (first + stop) // 2
        in_first_half = self._in_first_half(samples, first, stop)
        return self._counts(in_first_half, first, middle) + self._counts(
            samples - in_first_half, middle, stop
        )

    def _in_first_half(self, samples: int, first: int, stop: int) -> int:
        part = self._weight_before[(first + stop) // 2] - self._weight_before[first]
        whole = self._weight_before[stop] - self._weight_before[first]
        return (2 * samples * part + whole) // (2 * whole)
