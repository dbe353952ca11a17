"""Tokenization of text in any script, without a dictionary or a language model."""

import re
import unicodedata

MAX_WORDS = 64
"""Distinct words read from the start of a text."""
_MAX_CHARACTERS = 2000

_UNSPACED_RUN = re.compile(
    "(["
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Myanmar, Khmer
    "\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"  # Kana, Han
    "\uac00-\ud7af"  # Hangul, whose words have attached particles
    "]+)"
)


class _SeparatorTable(dict[int, int | None]):
    """A `str.translate` table that keeps letters, digits and combining marks.

    The regular expression `\\w` would split Indic words at each vowel sign.
    """

    def __missing__(self, code_point: int) -> int | None:
        category = unicodedata.category(chr(code_point))
        is_ignored = category == "Cf" or 0xFE00 <= code_point <= 0xFE0F  # Joiners and selectors.
        replacement = None if is_ignored else code_point if category[0] in "LMN" else ord(" ")
        if code_point <= 0xFFFF:
            self[code_point] = replacement
        return replacement


_SEPARATORS = _SeparatorTable()


def split_words(text: str) -> list[str]:
    """Return distinct case-folded words in order. Scripts without spaces give character bigrams."""
    text = unicodedata.normalize("NFKC", text[:_MAX_CHARACTERS]).casefold().translate(_SEPARATORS)
    words = []
    for index, run in enumerate(_UNSPACED_RUN.split(text)):
        if index % 2:
            words += [run[start : start + 2] for start in range(max(1, len(run) - 1))]
        else:
            words += run.split()
    return list(dict.fromkeys(words))[:MAX_WORDS]
