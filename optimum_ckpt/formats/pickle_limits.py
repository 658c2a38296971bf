"""Keeps what a pickle builds safe to hash, compare and print, so that no code that uses it has to take care.

An `Instance` does all three by identity. Plain containers do them by content, once for each mention: 60 tuples that
each hold the previous one twice have 2**60 items.
"""

from collections.abc import Iterator
from typing import Any

MAX_KEY_ITEMS = 32
MAX_TUPLE_DEPTH = 32  # hashing recurses on the C stack, unchecked
FREE_ITEMS, ITEMS_PER_BYTE = 1 << 21, 4  # what mentioning values again may add to a pickle
SHORT_TEXT = 256
CONTAINERS = (tuple, list, dict)


def safe_key(key: Any) -> Any:
    """`key`, if hashing it is quick."""
    if type(key) is tuple:
        items = list(key[: MAX_KEY_ITEMS + 1])
        for item in items:  # which grows
            if len(items) > MAX_KEY_ITEMS:
                raise ValueError("a key is too long or nested too deeply")
            if type(item) is tuple:
                items += item[:MAX_KEY_ITEMS]
    return key


def shallow_tuple(items: list[Any], depths: dict[int, int]) -> tuple[Any, ...]:
    """`depths` has, by id, those of the tuples made so far that hold other tuples."""
    made, depth = tuple(items), 0
    for item in items:
        if type(item) is tuple:
            depth = inner + 1 if (inner := depths.get(id(item), 0)) >= depth else depth
    if depth > MAX_TUPLE_DEPTH:
        raise ValueError("a tuple is nested too deeply")
    if depth or id(made) in depths:  # a freed tuple may have had its id
        depths[id(made)] = depth
    return made


def require_proportionate(repeated: list[Any], nbytes: int) -> None:
    """Counts the items and characters of `repeated` as printing would meet them, until they are too many."""
    room = FREE_ITEMS + ITEMS_PER_BYTE * nbytes
    path: dict[int, Iterator[Any]] = {id(repeated): iter(repeated)}
    while path:
        for value in next(reversed(path.values())):
            room -= 1 + (len(value) if type(value) in (str, bytes) and len(value) > SHORT_TEXT else 0)
            if room < 0:
                raise ValueError("the pickle repeats its values more than a checkpoint does")
            if type(value) in CONTAINERS and value and id(value) not in path:
                path[id(value)] = iter((*value, *value.values()) if type(value) is dict else value)
                break
        else:
            path.popitem()
