"""Picks the model out of a nested training state, which also holds optimizers, counters and perhaps other models."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate, takewhile
from pathlib import Path

from ..core.errors import CheckpointNotFoundError, OptionError, some
from ..core.names import MAX_NAME_LENGTH

Keys = tuple[str, ...]  # the way to a value through nested dicts and lists

TOP_LEVEL = "."
OPTIMIZER_STATE = re.compile(r"(^|\.)optim(izer)?s?(_\w+)?\.|\.exp_avg(_sq)?$")
STATE_CONTAINER = re.compile(r"(\w+_)?(optim(izer)?|scheduler|scaler|rng|random_state|(data)?loader|loop)s?(_\w+|\d*)")
STATE_VALUE = re.compile(r"(global_)?step|epoch|iteration|n_averaged|(\w+_)?(loss|rng(_\w+)?)|(.*\.)?_extra_state")
STEP_NAMES = ("global_step", "step", "iteration")
MOST_LEVELS = 16  # of a name that a note spells out


class Kind(Enum):
    ARRAY = auto()
    SCALAR = auto()  # a tensor without dimensions
    OTHER = auto()


@dataclass(frozen=True)
class Choice:
    keys: dict[str, Keys]  # by parameter name
    step: Keys | None  # where the step counter is
    notes: list[str]


def choose(entries: Mapping[Keys, Kind], wanted: str | None, source: Path, *, lightning: bool = False) -> Choice:
    """The one set of weights in `entries`, or the one that `wanted` names. A note lists all other tensors."""
    entries = {keys: kind for keys, kind in entries.items() if _has_short_name(keys, kind)}
    optimizers = {keys[: keys.index("param_groups")] for keys in entries if "param_groups" in keys}
    rest = {keys: kind for keys, kind in entries.items() if not _is_in_training_state(keys, optimizers)}
    weights = [keys for keys, kind in rest.items() if kind != Kind.OTHER and not STATE_VALUE.fullmatch(keys[-1])]
    candidates = _candidates(_groups(weights, lightning), entries)
    if not candidates:
        held = some(dict.fromkeys(keys[0] for keys in entries), 6) or "nothing"
        raise CheckpointNotFoundError(f"{source} holds no model weights, only {held}.")

    label, chosen = _pick(candidates, weights, wanted, source)
    left_out = _left_out((keys for keys, kind in entries.items() if kind != Kind.OTHER), set(chosen.values()))
    origin = "" if label == TOP_LEVEL else f"; the weights are those under {label}"
    counters = [keys for keys, kind in rest.items() if kind == Kind.OTHER and keys[-1] in STEP_NAMES]
    step = min(counters, key=lambda keys: (len(keys), STEP_NAMES.index(keys[-1])), default=None)
    return Choice(chosen, step, [f"Left out {some(left_out, 6)}{origin}."] if left_out else [])


def _has_short_name(keys: Keys, kind: Kind) -> bool:
    """The patterns take quadratic time. A plain value under a long key, such as a cached prompt, is passed over."""
    is_short = sum(map(len, keys)) + len(keys) <= MAX_NAME_LENGTH + 1
    if not is_short and kind != Kind.OTHER:
        raise ValueError(f"a name that begins {keys[0][:60]!r} has more than {MAX_NAME_LENGTH:,} characters")
    return is_short


def _is_in_training_state(keys: Keys, optimizers: set[Keys]) -> bool:
    return (
        bool(OPTIMIZER_STATE.search(".".join(keys)))
        or any(map(STATE_CONTAINER.fullmatch, keys[:-1]))
        or any(keys[:depth] in optimizers for depth, key in enumerate(keys) if key in ("state", "param_groups"))
    )


def _groups(weights: list[Keys], lightning: bool) -> dict[str, dict[str, Keys]]:
    """The tensors of each dict, by its label. A LightningModule's attributes count as dicts of their own."""
    has_own_head = any(keys[-1] == "lm_head.weight" for keys in weights)  # it is the model, not its holder
    groups: dict[str, dict[str, Keys]] = defaultdict(dict)
    for keys in weights:
        is_attribute = lightning and not has_own_head and len(keys) == 2
        *outer, name = (keys[0], *keys[1].split(".", 1)) if is_attribute else keys
        _add(groups[".".join(outer) or TOP_LEVEL], name, keys)
    return groups


def _candidates(groups: dict[str, dict[str, Keys]], entries: Mapping[Keys, Kind]) -> dict[str, dict[str, Keys]]:
    """The groups that look like a module's state dict, or failing those, all that have named arrays."""
    for pattern in (r".*\..*|weight", r".*\D.*"):
        found = {
            label: group
            for label, group in groups.items()
            if any(entries[keys] == Kind.ARRAY and re.fullmatch(pattern, name) for name, keys in group.items())
        }
        if found:
            break
    return found


def _pick(
    candidates: dict[str, dict[str, Keys]], weights: list[Keys], wanted: str | None, source: Path
) -> tuple[str, dict[str, Keys]]:
    if wanted is None:
        labels = list(candidates)
    elif wanted in candidates:
        labels = [wanted]
    elif beneath := _beneath(wanted, weights):
        return wanted, beneath
    else:
        labels = [label for label in candidates if label.endswith(f".{wanted}")]
        labels = labels or [label for label in candidates if wanted in label]
    if len(labels) == 1:
        return labels[0], candidates[labels[0]]

    names = some(candidates, 12)
    if wanted is not None:
        raise OptionError(f"--weights {wanted} does not name one set of weights in {source}. It has: {names}")
    levels = zip(*(label.split(".") for label in candidates), strict=False)
    parent = ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)) or TOP_LEVEL
    whole = "" if parent in candidates else f", or take them together with `--weights {parent}`"
    raise OptionError(f"{source} holds several sets of weights ({names}). Choose one with --weights NAME{whole}.")


def _beneath(label: str, weights: list[Keys]) -> dict[str, Keys]:
    prefix = "" if label == TOP_LEVEL else f"{label.removesuffix('.')}."
    found: dict[str, Keys] = {}
    for keys in weights:
        if (name := ".".join(keys)).startswith(prefix):
            _add(found, name.removeprefix(prefix), keys)
    return found


def _add(group: dict[str, Keys], name: str, keys: Keys) -> None:
    if group.setdefault(name, keys) != keys:
        raise ValueError(f"two entries are called {'.'.join(keys)}")


def _left_out(tensors: Iterable[Keys], chosen: set[Keys]) -> list[str]:
    """The shortest names that cover the other tensors and none of the chosen."""

    def prefixes(keys: Keys) -> list[str]:
        return list(accumulate(".".join(keys).split(".", MOST_LEVELS), "{}.{}".format))

    used = {prefix for keys in chosen for prefix in prefixes(keys)[:-1]}
    others = (prefixes(keys) for keys in tensors if keys not in chosen)
    return list(dict.fromkeys(next((name for name in names if name not in used), names[-1]) for names in others))
