"""How far one model's tensors lie from another's, and whether their way of storing explains it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.boxes import Box
from ..core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from ..core.errors import findings
from ..core.files import Stored
from ..core.model import Tensors
from ..core.numeric import cast
from ..core.tensors import LazyTensor, leaves
from ..quantization.ternary import Ternary
from .reading import Reader

# The relative error allowed up to so many stored bits per weight: about twice what trained weights show.
LIMITS = {5: 0.3, 10: 0.08}
TERNARY_LIMIT = 0.15  # from the source's own ternary form; the two recipes disagree on a few codes in a thousand
LAYER = re.compile(r".*?\.\d+(?=\.)")


class Distance(NamedTuple):
    squared_error: float = 0
    squared_norm: float = 0
    unexplained: float = 0  # elements that neither equal the reference nor are its rounding to 16 bits
    worst: float = 0
    most: float = 0  # the largest and smallest non-zero magnitudes of the model's side
    least: float = math.inf

    @staticmethod
    def over(parts: Iterable["Distance"]) -> "Distance":
        rules = sum, sum, sum, max, max, min
        columns = zip(Distance(), *parts, strict=True)
        return Distance(*(rule(column) for rule, column in zip(rules, columns, strict=True)))  # type: ignore[operator]

    @property
    def relative(self) -> float:
        return math.sqrt(self.squared_error / (self.squared_norm or 1))


@dataclass(frozen=True)
class LayerError:
    layer: str
    relative_error: float | None  # the norm of the difference over the norm of the source; None if not a number
    max_abs_error: float | None


@dataclass(frozen=True)
class Comparison:
    layers: list[LayerError]
    problems: list[str]
    finite: set[str]  # the tensors that were seen on the way to hold no NaN or infinity


def compare(tensors: Tensors, reference: Tensors, tolerance: float | None, reader: Reader) -> Comparison:
    common = {name: t for name, t in tensors.items() if name in reference and t.shape == reference[name].shape}
    distances = _distances(common, reference, reader)
    if tolerance is None:
        too_far = [
            name
            for name, distance in distances.items()
            if not distance.relative <= _limit(common[name]) and distance.unexplained
        ]
        too_far = _not_ternarized(too_far, common, reference, distances, reader)
    else:
        too_far = [name for name, distance in distances.items() if not distance.relative <= tolerance]
    too_far.sort(key=lambda name: -distances[name].relative)

    layers = defaultdict(list)
    for name in sorted(distances, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(12), name)):
        layers[match[0] if (match := LAYER.match(name)) else name.rpartition(".")[0] or name].append(distances[name])
    totals = {layer: Distance.over(parts) for layer, parts in layers.items()}
    allowed = "its storage explains" if tolerance is None else f"{tolerance:g}"
    found = {
        "Only in the source": [name for name in reference if name not in tensors],
        "Not in the source": [name for name in tensors if name not in reference],
        "Of another shape in the source": [name for name in tensors if name in reference and name not in common],
        f"Further from the source than {allowed}": [f"{name} ({distances[name].relative:.2g})" for name in too_far],
    }
    errors = [LayerError(layer, _number(total.relative), _number(total.worst)) for layer, total in totals.items()]
    finite = {name for name, each in distances.items() if math.isfinite(each.squared_error + each.squared_norm)}
    return Comparison(errors, findings(found), finite)


def _distances(tensors: Tensors, reference: Tensors, reader: Reader) -> dict[str, Distance]:
    from .distance_kernels import measure

    def of_piece(name: str, box: Box) -> Distance:
        pair = tensors[name], reference[name]
        if all(tensor.dtype in FLOATS for tensor in pair):
            values = (tensor.read(box).reshape(-1) for tensor in pair)
            return Distance(*measure(*values, np.empty(0, BFLOAT16.carrier), np.empty(0, FLOAT16.carrier)))
        got, expected = (_as_numbers(tensor, name, box) for tensor in pair)
        error = np.abs(got.astype(complex) - expected)
        return Distance(
            float((error**2).sum()),
            float((np.abs(expected) ** 2.0).sum()),
            float((got != expected).sum()),
            float(error.max()),
        )

    return {name: Distance.over(parts) for name, parts in reader.map_pieces(of_piece, tensors).items()}


def _as_numbers(tensor: LazyTensor, name: str, box: Box) -> np.ndarray:
    return (cast(tensor, FLOAT32, name) if tensor.dtype in FLOATS else tensor).read(box)


def _limit(tensor: LazyTensor) -> float:
    """Zero for a dense tensor, which must be the source's up to rounding."""
    bits = 8 * sum(part.nbytes for part in set(leaves([tensor])) if isinstance(part, Stored)) / tensor.size
    is_quantized = tensor.dtype in FLOATS and len(tensor.shape) > 1
    return next((limit for most, limit in LIMITS.items() if bits <= most and is_quantized), 0)


def _not_ternarized(
    names: list[str], tensors: Tensors, reference: Tensors, distances: dict[str, Distance], reader: Reader
) -> list[str]:
    """A ternary matrix lies far from its latent weights by design, so it is held against their ternary form."""
    ternary = {
        name: Ternary.of(reference[name], name, FLOAT32).dense()
        for name in names
        if len(tensors[name].shape) == 2 and distances[name].most == distances[name].least
        if math.isfinite(distances[name].squared_norm) and reference[name].dtype in FLOATS
    }
    again = _distances({name: tensors[name] for name in ternary}, ternary, reader)
    return [name for name in names if name not in again or not again[name].relative <= TERNARY_LIMIT]


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None
