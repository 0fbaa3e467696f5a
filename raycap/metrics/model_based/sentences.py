"""Splits a text into sentences, for the metrics that judge them one by one."""

from collections.abc import Callable

from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer, PunktTokenizer

from raycap.errors import InputError

_TITLES = ("dr", "mr", "mrs", "ms", "prof", "st")
_ABBREVIATIONS = (*_TITLES, "vs", "a.m", "p.m", "u.s", "inc", "co", "corp", "ltd")

Splitter = Callable[[str], list[str]]


def plain_splitter() -> Splitter:
    """NLTK's Punkt algorithm with a few abbreviations in place of its trained tables."""
    parameters = PunktParameters()
    parameters.abbrev_types = set(_ABBREVIATIONS)
    return PunktSentenceTokenizer(parameters).tokenize


def evaluators_splitter() -> Splitter:
    """With NLTK's English tables, which are never downloaded."""
    try:
        return PunktTokenizer("english").tokenize
    except LookupError:
        raise InputError(
            "alignscore splits sentences by NLTK's English tables, which are not installed here. Run "
            "`python -m nltk.downloader punkt_tab` on each machine. Or ask for alignscore_custom, with the "
            "model yzha/AlignScore, which needs none and may split an abbreviation differently."
        ) from None
