"""The shapes that a graph's inputs are padded to, so that all can be compiled at load."""

from bisect import bisect_left
from collections.abc import Iterator

from ccformer.features.encoder import get_padded_length

MAX_PASS_CANDIDATES = 2_048

SMALL_COUNTS = range(8, 256, 8)
_COUNTS = [
    *SMALL_COUNTS,
    *(base + base // 8 * eighth for base in (256, 512, 1024) for eighth in range(8)),
    MAX_PASS_CANDIDATES,
]


def pad_candidate_count(count: int) -> int:
    return _COUNTS[bisect_left(_COUNTS, count)]


class LengthBuckets:
    """Sequence lengths that double, from `alignment` up to `max_length`."""

    def __init__(self, alignment: int, max_length: int) -> None:
        largest = get_padded_length(max_length - 1, alignment)
        doubled = (alignment << power for power in range((largest // alignment).bit_length()))
        self.lengths = sorted({*doubled, largest})

    def select_bucket(self, length: int) -> int:
        return self.lengths[bisect_left(self.lengths, length)]

    @staticmethod
    def is_nearly_full(length: int, bucket: int) -> bool:
        """Whether one pass of size `bucket` is cheaper than several smaller passes."""
        return 4 * length > 3 * bucket

    def split_span(self, start: int, end: int, padded_length: int) -> Iterator[slice]:
        """Cover the aligned span with bucket-sized chunks that stay within `padded_length`."""
        while start < end:
            size = self.select_bucket(end - start)
            if not self.is_nearly_full(end - start, size):
                size = self.lengths[self.lengths.index(size) - 1]
            start = min(start, padded_length - size)
            yield slice(start, start + size)
            start += size
