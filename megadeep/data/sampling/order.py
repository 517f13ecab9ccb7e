"""The order of samples, as arithmetic on counts. It does not know what a sample holds."""

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

from megadeep import rng
from megadeep.data.sampling.blend import Blend
from megadeep.data.sampling.shuffle import shuffled


class TrainOrder:
    """Endless: each source gives each of its items once an epoch, in a new order every epoch."""

    def __init__(self, sizes: Sequence[int], blend: Blend, seed: int) -> None:
        self.sizes = sizes
        self.blend = blend
        self._seed = seed

    def locate(self, number: int) -> tuple[int, int]:
        """The source of sample `number`, and the item in it."""
        if number < 0:
            raise IndexError(f"sample numbers start at 0, not {number}")
        source, drawn = self.blend.locate(number)
        epoch, place = divmod(drawn, self.sizes[source])
        return source, shuffled(place, self.sizes[source], rng.key(self._seed, "data", source, epoch))


class ValidationOrder:
    """Each item at most once, source after source. Under a cap, evenly spaced items, shared by weight."""

    def __init__(self, sizes: Sequence[int], shares: Sequence[Fraction], cap: int | None) -> None:
        self.sizes = sizes
        self._quotas = list(sizes) if cap is None else _share_out(cap, sizes, shares)
        self._starts = [0, *accumulate(self._quotas)]

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, number: int) -> tuple[int, int]:
        """The source of sample `number`, and the item in it."""
        if not 0 <= number < len(self):
            raise IndexError(f"{number} is outside range({len(self)})")
        source = bisect_right(self._starts, number) - 1
        return source, (number - self._starts[source]) * self.sizes[source] // self._quotas[source]


def _share_out(cap: int, sizes: Sequence[int], shares: Sequence[Fraction]) -> list[int]:
    if sum(sizes) <= cap:
        return list(sizes)
    quotas = [0] * len(sizes)
    share_left = sum(shares)
    # Sources that run out first go first, so that the others make up what they lack.
    for source in sorted(range(len(sizes)), key=lambda source: sizes[source] / shares[source]):
        quotas[source] = min(sizes[source], round(cap * shares[source] / share_left))
        cap -= quotas[source]
        share_left -= shares[source]
    return quotas
