"""Classifies action names, to choose the default score when --tasks is absent."""

import re

from ccformer.data.readers.sql_table import normalize_name

_PREFIXES = "(is|has|was|did|user|item|ad|product|video|page|detail|long|valid|effective|num)*"
_SUFFIXES = "(e|s|es|d|ed|ing)?(item|product|content|video|flag|label|count|cnt)?"
_ENGAGEMENT = re.compile(
    _PREFIXES
    + "((add|added)(to)?)?"
    + "(click|clickthrough|clk|tap|tapp|view|pv|visit|open|read|watch|play|listen|finish|complet"
    + "|lik|lov|fav|favou?rit|upvot|sav|bookmark|collect|wishlist|shar|forward|repost|retweet"
    + "|comment|repl(y|ied)|follow|cart|basket|checkout|buy|bought|purchas|order|transaction|book"
    + "|convert|conversion|install|download|appl(y|ied)|signup|engag|engagement|interact"
    + "|interaction|relevant|positive|reward|response|outcome|label|target|y)"
    + _SUFFIXES
)
_NON_ENGAGEMENT = re.compile(
    _PREFIXES
    + "(impression|impress|imp|show|shown|seen|display|expos|exposure|serv|render|inview|recommend"
    + "|ignor|skip|skipp|dislik|hat|hid|hidden|dismiss|downvot|report|block|bounc|notinterest)"
    + _SUFFIXES
)


def is_engagement(name: str) -> bool:
    return bool(_ENGAGEMENT.fullmatch(normalize_name(name)))


def is_non_engagement(name: str) -> bool:
    """Whether the name is that of an exposure or of negative feedback."""
    return bool(_NON_ENGAGEMENT.fullmatch(normalize_name(name)))
