"""Small pieces of English that messages share."""

from collections.abc import Iterable


def counted(number: int, noun: str) -> str:
    ending = "es" if noun.endswith("ch") else "s"
    return f"{number} {noun}{ending * (number != 1)}"


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """As in "rank 0" and "ranks 0, 1 and 2"."""
    *first, last = map(str, sorted(numbers))
    return f"{noun}s {', '.join(first)} and {last}" if first else f"{noun} {last}"
