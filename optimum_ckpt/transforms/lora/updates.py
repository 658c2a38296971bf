"""Lays each LoRA layer over the base tensors that it changes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...core.boxes import Shape
from ...core.dtypes import FLOAT32
from ...core.errors import DamagedCheckpointError, UnsupportedCheckpointError, some
from ...core.model import Model
from ...core.tensors import Constant
from ..experts import EXPERT_NAMES, STACKED, ExpertNames
from .low_rank import Update
from .parts import Factors
from .settings import Settings
from .targets import Targets, misfit, unused

Updates = Iterator[tuple[str, Update]]

ONE = Constant(FLOAT32, (1, 1), np.float32(1).tobytes())
CONV1D_MODULES = (".c_attn", ".q_attn", ".c_proj", ".c_fc")
PARAMETER_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")  # PEFT wraps them in turn, the first innermost
FIRST_PEFT_WITH_OUTPUTS_FIRST = (0, 19)


@dataclass(frozen=True)
class Stack:
    """A 3-D parameter, such as a layer's experts, with its LoRA layer."""

    name: str
    factors: Factors
    shape: Shape
    holders: list[list[str]]  # for each expert, the base tensors with its rows; empty if the base has it stacked

    def fits(self, transposed: bool) -> bool:
        product = self.factors.b.shape[0], self.factors.a.shape[1]
        return self.shape[1:] == (product[::-1] if transposed else product)


@dataclass(frozen=True)
class Placer:
    base: Model
    targets: Targets
    settings: Settings

    def updates(self, layers: list[Factors]) -> dict[str, list[Update]]:
        """By base tensor: its update, or one for each entry if it is a stack."""
        by_module = defaultdict(list)
        for factors in sorted(layers, key=lambda factors: -len(factors.path)):
            by_module[factors.module].append(factors)
        found, stacks = defaultdict(list), []
        for module, nested in by_module.items():
            for parameter, factors in zip(self._parameters(module, len(nested)), nested, strict=True):
                if parameter and (stack := self._stack(f"{module}.{parameter}", factors)):
                    stacks.append(stack)
                    continue
                for name, update in self._of_weight(factors, parameter):
                    if name in found:
                        raise DamagedCheckpointError(f"The adapter has two LoRA layers for {name}.")
                    found[name].append(update)
        transposed = bool(stacks) and self._are_transposed(stacks)
        for name, update in (pair for stack in stacks for pair in self._of_stack(stack, transposed)):
            found[name].append(update)
        return dict(found)

    def _parameters(self, module: str, count: int) -> list[str]:
        """What the layers around `module` adapt, innermost first. "" stands for the module itself."""
        names = [
            name
            for name in self.settings.parameters(module)
            if self.targets.find(f"{module}.{name}") or self._holders(f"{module}.{name}")
        ]
        if len(names) > 1 and not set(names) <= set(PARAMETER_ORDER):
            raise UnsupportedCheckpointError(f"The adapter does not tell {some(names)} of {module} apart.")
        if len(names or [""]) != count:
            raise unused(module) if not names else misfit(f"the layers of {module}", [count], [len(names)])
        return sorted(names, key=PARAMETER_ORDER.index) if len(names) > 1 else names or [""]

    def _of_weight(self, factors: Factors, parameter: str) -> Updates:
        module, (rank, *inputs), outputs = factors.module, factors.a.shape, factors.b.shape[0]
        name = self.targets.require(f"{module}.{parameter or 'weight'}")
        shape, actual = (outputs, *inputs), self.base.tensors[name].shape
        transposed = factors.is_embedding or (not parameter and self._is_conv1d(module, shape, actual))
        if actual != (shape := shape[::-1] if transposed else shape):
            raise misfit(name, shape, actual)
        for vector in (factors.magnitude, factors.bias):
            if vector and vector.size != outputs:
                raise misfit(f"the outputs of {name}", vector.shape, [outputs])

        scale = self.settings.scale(f"{module}.{parameter}" if parameter else module, rank)
        left, right = factors.b.reshape((outputs, rank)), factors.a.reshape((rank, math.prod(inputs)))
        update = Update(left, right, scale, factors.magnitude and factors.magnitude.reshape((outputs,)))
        yield name, update.transposed() if transposed else update
        if factors.bias:
            if (bias := self.targets.find(f"{module}.bias")) is None:
                raise UnsupportedCheckpointError(f"The adapter has lora_bias, but {module} has no bias to add it to.")
            yield bias, Update(ONE, factors.bias.reshape((1, outputs)), scale)

    def _is_conv1d(self, module: str, linear: Shape, actual: Shape) -> bool:
        """Whether the weight is (inputs, outputs). PEFT goes by the layer's class and overrules `fan_in_fan_out`."""
        if len(linear) != 2 or linear[0] != linear[1]:
            return len(linear) == 2 and actual == linear[::-1]
        if module.endswith(CONV1D_MODULES) and self._attention_shapes:
            return all(rows < columns for rows, columns in self._attention_shapes)
        is_custom = not self.base.setting("model_type") or self.base.setting("auto_map")
        return bool(is_custom and self.settings.get("fan_in_fan_out"))

    @cached_property
    def _attention_shapes(self) -> list[Shape]:
        """`c_attn` has more outputs than inputs, so it shows how the model stores the layers named like it."""
        return [tensor.shape for name, tensor in self.base.tensors.items() if name.endswith(".c_attn.weight")]

    def _holders(self, name: str) -> list[list[str]]:
        if not (match := STACKED.fullmatch(name)):
            return []
        names = EXPERT_NAMES.get(self.base.setting("model_type"))
        for spelling in [names] if names else [ExpertNames(), *EXPERT_NAMES.values()]:
            linears = [spelling.down] if match[2] == "down_proj" else [spelling.gate, spelling.up]
            holders: list[list[str]] = []
            while self.targets.find(f"{match[1]}.{len(holders)}.{linears[0]}.weight"):
                holders.append([self.targets.require(f"{match[1]}.{len(holders)}.{own}.weight") for own in linears])
            if holders:
                return holders
        return []

    def _stack(self, name: str, factors: Factors) -> Stack | None:
        if stored := self.targets.find(name):
            shape = self.base.tensors[stored].shape
            return Stack(name, factors, shape, []) if len(shape) == 3 else None
        holders = self._holders(name)
        (rows, columns), *others = {self.base.tensors[own].shape for expert in holders for own in expert}
        if others:
            raise misfit(name, (rows, columns), others[0])
        return Stack(name, factors, (len(holders), len(holders[0]) * rows, columns), holders)

    def _are_transposed(self, stacks: list[Stack]) -> bool:
        """Whether `b @ a` is the transpose of an expert, as it was in every model until PEFT 0.19."""
        for stack in stacks:
            if stack.shape[1] != stack.shape[2]:
                return stack.fits(transposed=True)
        if self.base.setting("model_type") == "gpt_oss":
            return True
        if stacks[0].holders and (version := self.settings.peft_version):
            return version < FIRST_PEFT_WITH_OUTPUTS_FIRST
        raise UnsupportedCheckpointError(
            f"The experts of {stacks[0].name} are square, and PEFT's versions orient them differently. "
            "Merge this adapter with the PEFT that trained it."
        )

    def _of_stack(self, stack: Stack, transposed: bool) -> Updates:
        """The rows of `a` are grouped by expert. The columns of `b` are grouped by rank."""
        a, b, (count, *_) = stack.factors.a, stack.factors.b, stack.shape
        if stack.factors.magnitude or stack.factors.bias:
            raise UnsupportedCheckpointError(f"PEFT has neither use_dora nor lora_bias for {stack.name}.")
        if len(a.shape) != 2 or a.shape[0] % count or not stack.fits(transposed):
            raise misfit(stack.name, (*b.shape, *a.shape[1:]), stack.shape)
        outputs, rank = b.shape[0], a.shape[0] // count
        scale = self.settings.scale(stack.name, rank)
        columns = b.reshape((outputs * rank, count)).chunk(count, axis=1)
        for expert, (left, right) in enumerate(zip(columns, a.chunk(count), strict=True)):
            update = Update(left.reshape((outputs, rank)), right, scale)
            update = update.transposed() if transposed else update
            names = stack.holders[expert] if stack.holders else [self.targets.require(stack.name)]
            for name, rows in zip(names, update.left.chunk(len(names)), strict=True):
                yield name, Update(rows, update.right, scale)
