"""Reads a pickle as data: nothing that it names is imported or called.

A name becomes a `Global`, and a call becomes an `Instance` that records its arguments. This is an interpreter of its
own because pickle's, even with `find_class` overridden, lets a few bytes allocate gigabytes or crash the process.
"""

import pickle
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .pickle_limits import CONTAINERS, SHORT_TEXT, require_proportionate, safe_key, shallow_tuple

MAX_BYTES = 256 << 20
MAX_NAME = 256


@dataclass(frozen=True)
class Global:
    name: str  # module and qualified name: "torch.float32"


@dataclass(eq=False, repr=False, slots=True)
class Instance:
    """The result of calling `name` with `args`, and what the pickle then put into it."""

    name: str
    args: tuple[Any, ...]
    state: Any = None
    items: Any = None  # a dict or a list, for subclasses of those

    @property
    def attributes(self) -> dict[str, Any]:
        """Its attributes, whether it kept them in a dict or in slots."""
        if isinstance(self.state, dict):
            return self.state
        parts = self.state[:2] if isinstance(self.state, tuple) else ()
        return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}

    def __repr__(self) -> str:
        return f"<{self.name}>"


class Truncated(ValueError):
    """The data ended before the pickle did."""


def unpickle(data: bytes, position: int = 0, compact: Mapping[str, Callable[[Any], Any]] = {}) -> tuple[Any, int]:
    """The object pickled at `position` with protocol 2 to 5, and the position after it.

    Malformed data raises one of the exceptions that `parsing` turns into a DamagedCheckpointError.

    `compact` is for pickles of millions of records. An instance of a class that it names is replaced, where it first
    occurs, by what that function makes of its state, and nothing is kept that the pickle does not mention again.
    """
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    repeated: list[Any] = []
    depths: dict[int, int] = {}
    start, size, memoized, recalled = position, len(data), 0, _recalled(data) if compact else None
    while position < size:
        operation, width, decode = _OPCODES[data[position]]
        position += 1
        if operation == "memoize":  # a third of all opcodes
            if recalled is None or memoized in recalled:
                memo[memoized] = stack[-1]
            memoized += 1
            continue
        if width:
            if position + width > size:
                break
            number = data[position] if width == 1 else _NUMBERS[width](data, position)[0]
            position += width

        # Ordered by how often they occur in checkpoints.
        if operation == "get":
            stack.append(value := memo[number])
            if len(value) > SHORT_TEXT if (kind := type(value)) is str or kind is bytes else kind in CONTAINERS:
                repeated.append(value)
        elif operation == "tuple":  # `decode` is its length, or None for all since the mark
            if decode:
                stack[-decode] = shallow_tuple(stack[-decode:], depths)
                del stack[len(stack) - decode + 1 :]
            else:
                items, stack = stack, outer_stacks.pop()
                stack.append(shallow_tuple(items, depths))
        elif operation == "stack":
            decode(stack)
        elif operation == "put":
            memo[number] = stack[-1]
        elif operation == "number":
            stack.append(number if decode is None else decode(number))
        elif operation == "mark":
            outer_stacks.append(stack)
            stack = []
        elif operation == "new":
            stack.append(decode())
        elif operation == "sized":
            if position + number > size:
                break
            stack.append(decode(data[position : position + number]))
            position += number
        elif operation == "marked":
            items, stack = stack, outer_stacks.pop()
            decode(stack, items)
        elif operation == "build":
            state = stack.pop()
            if type(target := stack[-1]) is Instance:  # otherwise a state dict receiving its `_metadata`
                target.state = state
                if target.name in compact:
                    stack[-1] = compact[target.name](state)
        elif operation == "global":
            if (middle := data.find(b"\n", position)) < 0 or (end := data.find(b"\n", middle + 1)) < 0:
                break
            stack.append(Global(data[position:end].decode().replace("\n", ".")[:MAX_NAME]))
            position = end + 1
        elif operation == "stop":
            require_proportionate(repeated, position - start)
            return stack.pop(), position
        elif operation != "skip":
            raise ValueError(f"pickle opcode {data[position - 1]:#04x} is not one that checkpoints use")
    raise Truncated("the pickle is cut short")


def _recalled(data: bytes, step: int = 1 << 20) -> set[int]:
    """Every memo index that `data` can ask for, and a few more: any byte may be taken for the opcode that asks."""
    found = set(range(256))
    for start in range(0, len(data), step):
        block = np.frombuffer(data[start : start + step + 4], np.uint8)
        places = np.flatnonzero(block[:-4] == pickle.LONG_BINGET[0])
        indices = block[places[:, None] + np.arange(1, 5)].view("<u4")
        found.update(indices[indices < len(data)].tolist())
    return found


def _container(target: Any, kind: type) -> Any:
    if type(target) is not Instance:
        return target
    if target.items is None:
        target.items = kind()
    return target.items


def _set_items(stack: list[Any], items: list[Any]) -> None:
    if type(target := _container(stack[-1], dict)) is not dict:
        raise ValueError("the pickle sets items of something that is not a dict")
    for place in range(0, len(items), 2):
        target[key if type(key := items[place]) is str else safe_key(key)] = items[place + 1]


def _append(stack: list[Any], items: list[Any]) -> None:
    _container(stack[-1], list).extend(items)


def _take(stack: list[Any], count: int) -> list[Any]:
    if len(stack) < count:
        raise ValueError("the pickle's stack ran empty")
    items = stack[-count:]
    del stack[-count:]
    return items


def _call(stack: list[Any]) -> None:
    args, target = stack.pop(), stack.pop()
    if type(args) is not tuple:
        raise ValueError("a call's arguments are not a tuple")
    # Only containers are rebuilt, and without copying, so that memory stays proportional to the pickle.
    if target.name == "collections.OrderedDict" and not args:
        stack.append({})
    elif target.name in ("torch.Size", "builtins.set", "__builtin__.set") and len(args) == 1:
        stack.append(args[0])  # a tuple for a shape, a list for a set
    else:
        stack.append(Instance(target.name, args))


def _call_with_keywords(stack: list[Any]) -> None:
    stack.pop()
    _call(stack)


def _signed(number: int) -> int:
    return number - (number >> 31 << 32)


def _long(raw: bytes) -> int:
    return int.from_bytes(raw, "little", signed=True)


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _global_from(stack: list[Any]) -> None:
    stack.append(Global(".".join(part[:MAX_NAME] for part in _take(stack, 2))[:MAX_NAME]))


# opcode: (operation, bytes of its numeric argument, helper)
_TABLE: dict[bytes, tuple[str, int, Any]] = {
    pickle.PROTO: ("skip", 1, None),
    pickle.FRAME: ("skip", 8, None),
    pickle.STOP: ("stop", 0, None),
    pickle.MARK: ("mark", 0, None),
    pickle.BINGET: ("get", 1, None),
    pickle.LONG_BINGET: ("get", 4, None),
    pickle.BINPUT: ("put", 1, None),
    pickle.LONG_BINPUT: ("put", 4, None),
    pickle.MEMOIZE: ("memoize", 0, None),
    pickle.BININT1: ("number", 1, None),
    pickle.BININT2: ("number", 2, None),
    pickle.BININT: ("number", 4, _signed),
    pickle.BINFLOAT: ("number", 8, lambda bits: struct.unpack(">d", bits.to_bytes(8, "little"))[0]),
    pickle.LONG1: ("sized", 1, _long),
    pickle.SHORT_BINUNICODE: ("sized", 1, _text),
    pickle.BINUNICODE: ("sized", 4, _text),
    pickle.SHORT_BINSTRING: ("sized", 1, lambda raw: raw.decode("latin-1")),
    pickle.BINSTRING: ("sized", 4, lambda raw: raw.decode("latin-1")),
    pickle.SHORT_BINBYTES: ("sized", 1, bytes),
    pickle.BINBYTES: ("sized", 4, bytes),
    pickle.BYTEARRAY8: ("sized", 8, bytes),
    pickle.NONE: ("new", 0, type(None)),
    pickle.NEWTRUE: ("new", 0, lambda: True),
    pickle.NEWFALSE: ("new", 0, bool),
    pickle.EMPTY_TUPLE: ("new", 0, tuple),
    pickle.EMPTY_LIST: ("new", 0, list),
    pickle.EMPTY_SET: ("new", 0, list),
    pickle.EMPTY_DICT: ("new", 0, dict),
    pickle.TUPLE: ("tuple", 0, None),
    pickle.FROZENSET: ("tuple", 0, None),
    pickle.SETITEMS: ("marked", 0, _set_items),
    pickle.APPENDS: ("marked", 0, _append),
    pickle.ADDITEMS: ("marked", 0, _append),
    pickle.POP_MARK: ("marked", 0, lambda stack, items: None),
    pickle.TUPLE1: ("tuple", 0, 1),
    pickle.TUPLE2: ("tuple", 0, 2),
    pickle.TUPLE3: ("tuple", 0, 3),
    pickle.SETITEM: ("stack", 0, lambda stack: _set_items(stack, _take(stack, 2))),
    pickle.APPEND: ("stack", 0, lambda stack: _append(stack, _take(stack, 1))),
    pickle.POP: ("stack", 0, list.pop),
    pickle.REDUCE: ("stack", 0, _call),
    pickle.NEWOBJ: ("stack", 0, _call),
    pickle.NEWOBJ_EX: ("stack", 0, _call_with_keywords),
    pickle.BUILD: ("build", 0, None),
    pickle.BINPERSID: ("stack", 0, lambda stack: stack.append(Instance("persistent_id", stack.pop()))),
    pickle.STACK_GLOBAL: ("stack", 0, _global_from),
    pickle.GLOBAL: ("global", 0, None),
}
_NUMBERS = {width: struct.Struct(f"<{code}").unpack_from for width, code in ((2, "H"), (4, "I"), (8, "Q"))}
_OPCODES = [_TABLE.get(bytes([code]), ("unknown", 0, None)) for code in range(256)]
