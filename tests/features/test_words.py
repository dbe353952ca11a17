import pytest

from ccformer.features.words import MAX_WORDS, split_words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Toy Story 4: the TOY (2019)", ["toy", "story", "4", "the", "2019"]),
        ("Ame\u0301lie AM\u00c9LIE Straße", ["am\u00e9lie", "strasse"]),
        ("Война и мир", ["война", "и", "мир"]),
        ("हिन्दी समाचार", ["हिन्दी", "समाचार"]),
        ("أخبار، اليوم", ["أخبار", "اليوم"]),
        ("东京奥运2020。猫", ["东京", "京奥", "奥运", "2020", "猫"]),
        ("ｱﾆﾒ", ["アニ", "ニメ"]),
        ("ข่าว", ["ข่", "่า", "าว"]),
        ("서울에서", ["서울", "울에", "에서"]),
        ("soft\u00adware \u2764\ufe0f \ud800 snake_case", ["software", "snake", "case"]),
        (" -- ", []),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_split_words(text, expected):
    assert split_words(text) == expected


def test_long_text_gives_its_first_words():
    words = [f"w{index}" for index in range(10_000)]
    assert split_words(" ".join(words)) == words[:MAX_WORDS]
