"""The mean of several steps of one model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.boxes import Box
from ..core.computed import Computed
from ..core.dtypes import FLOAT32, FLOATS
from ..core.errors import UnsupportedCheckpointError, some
from ..core.model import Model
from ..core.numeric import cast
from ..core.tensors import LazyTensor


@dataclass(frozen=True)
class Mean(Computed):
    terms: tuple[LazyTensor, ...]  # float32

    @property
    def children(self) -> Sequence[LazyTensor]:
        return self.terms

    def compute(self, box: Box, out: np.ndarray) -> None:
        first, *others = self.terms
        first.read_into(box, out)
        for term in others:
            out += term.read(box)
        out /= len(self.terms)


def average(models: Sequence[Model], *, keep_float32: bool) -> Model:
    """The last of `models`, with the mean of their float tensors: in float32, or else rounded to the last's dtypes."""
    last = models[-1]
    if last.is_packed:
        raise UnsupportedCheckpointError("Quantized steps cannot be averaged.")
    shapes = [{(name, tensor.shape) for name, tensor in model.tensors.items()} for model in models]
    if different := sorted({name for each in shapes for name, _ in each ^ shapes[-1]}):
        raise UnsupportedCheckpointError(f"The steps cannot be averaged: they disagree about {some(different)}.")

    tensors = dict(last.tensors)
    for name, tensor in last.tensors.items():
        terms = [model.tensors[name] for model in models]
        if tensor.dtype in FLOATS and any(term != tensor for term in terms):  # merged steps share most of their base
            mean = Mean(FLOAT32, tensor.shape, tuple(cast(term, FLOAT32, name) for term in terms))
            tensors[name] = mean if keep_float32 else cast(mean, tensor.dtype, name)
    return last.with_tensors(tensors)
