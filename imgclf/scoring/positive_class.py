"""Resolves the positive class of binary metrics from data.positive_class or from the class names."""

import re
from collections.abc import Sequence

from imgclf.errors import UserError, find_closest_match

_POSITIVE_WORD = re.compile(
    r"true|yes|y|pos|positive|present|cases?|malign\w*|abnormal\w*|anomal\w+|def|defect\w*|fault\w*|damaged?|"
    r"cancer\w*|tumou?r\w*|diseased?|infected|patholog\w+|sick|bad|fail\w*|ng|nok"
)
_NEGATIVE_WORD = re.compile(r"false|n|neg|negative|absent|controls?|benign\w*|normal|healthy|good|ok|pass|intact|none")
_NEGATION_WORDS = {"no", "non", "not", "without", "free"}
_NEGATION_PREFIXES = ("no", "non", "not", "un")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")
_NUMBER = re.compile(r"^-?\d+(?:\.\d+)?|\d+")


def resolve_positive_class(classes: Sequence[str], name: str) -> str:
    """Validates and returns `name`, the value of `data.positive_class`. If it is empty, infers the class."""
    if name and name not in classes:
        suggestion = find_closest_match(name, classes)
        raise UserError(f"data.positive_class={name!r} is not a class of the dataset. Did you mean {suggestion!r}?")
    return name or _infer_positive_class(classes)


def _infer_positive_class(classes: Sequence[str]) -> str:
    """Returns the class whose name has the highest polarity, or the first class if that is not unique."""
    words = [[word.casefold() for word in _WORD.findall(name)] for name in classes]
    polarities = list(map(_compute_polarity, words))
    if polarities.count(max(polarities)) == 1:
        return classes[polarities.index(max(polarities))]
    if len(classes) == 2:
        numbers = [tuple(map(float, _NUMBER.findall(name))) for name in classes]
        for index in (0, 1):
            is_negated = "".join(words[1 - index]) in [prefix + "".join(words[index]) for prefix in _NEGATION_PREFIXES]
            if is_negated or (numbers[index] == (1,) and numbers[1 - index] in ((0,), (-1,))):
                return classes[index]
    return classes[0]


def _compute_polarity(words: Sequence[str]) -> int:
    """Returns 1 if `words` denote a positive class, -1 if they denote a negative class, and otherwise 0."""
    is_negated = not _NEGATION_WORDS.isdisjoint(words)
    # Single letters are markers only as a whole name, as in the labels Y and N.
    words = [word for word in words if len(word) > 1 or len(words) == 1]
    if any(map(_NEGATIVE_WORD.fullmatch, words)):  # Takes precedence, as in "benign tumor".
        return 1 if is_negated else -1
    is_prefixed = any(
        word.startswith(prefix) and _POSITIVE_WORD.fullmatch(word.removeprefix(prefix))
        for word in words
        for prefix in _NEGATION_PREFIXES
    )
    return -1 if is_negated or is_prefixed else int(any(map(_POSITIVE_WORD.fullmatch, words)))
