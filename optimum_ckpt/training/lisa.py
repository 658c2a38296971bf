"""LISA: layerwise importance sampled AdamW (arXiv 2403.17919)."""

import random
from numbers import Integral
from typing import Any

from torch import nn
from transformers import TrainerCallback

from ..core.errors import OptionError
from .layers import find_layers
from .log import announce
from .ranks import ddp_wrappers, from_first_rank, reduce_trainable_only, sharding_of

# Kept on the parameter, so that after an interrupted run even a new callback can tell our freezing from the user's.
FROZEN_MARK = "_frozen_by_lisa"


class DynamicLayerActivationCallback(TrainerCallback):
    """Every `interval_steps` optimizer steps, draws `n_layers` decoder layers to train and freezes the others.

    A frozen layer has no gradients and no optimizer state. Embeddings, the head and whatever you froze are left alone.

        Trainer(model, args, callbacks=[DynamicLayerActivationCallback(n_layers=2, interval_steps=20)])

    `model` is optional: given, it is checked at once. `seed` defaults to the Trainer's. `layers` names the list of
    layers, such as "decoder.block", in a model that has several.
    """

    def __init__(
        self,
        n_layers: int,
        interval_steps: int,
        model: Any = None,
        *,
        seed: int | None = None,
        layers: str | None = None,
    ) -> None:
        for name, value in {"n_layers": n_layers, "interval_steps": interval_steps}.items():
            if not _is_integer(value) or value < 1:
                raise OptionError(f"`{name}` must be a whole number of at least 1, not {value!r}.")
        if seed is not None and not _is_integer(seed):
            raise OptionError(f"`seed` must be a whole number, not {seed!r}.")
        if layers is not None and not isinstance(layers, str):
            raise OptionError(f"`layers` must be a name such as 'model.layers', not a {type(layers).__name__}.")
        if model is not None and not isinstance(model, nn.Module):
            raise OptionError(f"`model` must be a torch module, not a {type(model).__name__}.")
        self.n_layers, self.interval_steps, self.seed, self.layers = n_layers, interval_steps, seed, layers
        self.active_layers_indices: list[int] = []
        self._drawable: dict[int, list[Any]] = {}  # the parameters that we switch, by layer
        self._wrappers: list[Any] = []
        self._interval: int | None = None
        if model is not None:
            self._survey(model)

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        _refuse_unsupported(args, model)
        self._survey(model)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, optimizer: Any, **kwargs: Any) -> None:
        # Freezing only starts here, so the optimizer has been built with every layer that may be drawn.
        _refuse_unsupported(args, model)
        self._drawable, self._wrappers = self._survey(model, optimizer), ddp_wrappers(model)
        self._seed = from_first_rank(args, args.seed if self.seed is None else self.seed)
        _let_gradients_reach_layers(args, model)
        self._interval = None
        self.on_step_begin(args, state, control, optimizer)

    def on_step_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **kwargs: Any) -> None:
        if (interval := state.global_step // self.interval_steps) == self._interval:
            return
        self._interval = interval
        draw = random.Random(f"{self._seed} {interval}")
        self.active_layers_indices = sorted(draw.sample(list(self._drawable), self.n_layers))
        self._activate(self.active_layers_indices, optimizer)
        if state.is_world_process_zero:
            announce(f"LISA trains layers {self.active_layers_indices} from step {state.global_step}.")

    def on_train_end(self, args: Any, state: Any, control: Any, optimizer: Any, **kwargs: Any) -> None:
        self._activate(list(self._drawable), optimizer)
        self._drawable, self._wrappers = {}, []

    def _activate(self, indices: list[int], optimizer: Any) -> None:
        active = {parameter for index in indices for parameter in self._drawable[index]}
        for parameter in (parameter for layer in self._drawable.values() for parameter in layer):
            if parameter in active:
                _thaw(parameter)
            else:
                setattr(parameter.requires_grad_(False), FROZEN_MARK, True)
                parameter.grad = None
                optimizer.state.pop(parameter, None)
        for wrapper in self._wrappers:
            reduce_trainable_only(wrapper)

    def _survey(self, model: Any, optimizer: Any = None) -> dict[int, list[Any]]:
        """The layers that can learn, each with the trainable parameters that it shares with no other part."""
        layers = find_layers(model, self.layers)
        for parameter in model.parameters():
            _thaw(parameter)
        inside = {module for layer in layers for module in layer.modules()}
        eligible = {parameter for parameter in model.parameters() if parameter.requires_grad}
        eligible -= {each for module in model.modules() if module not in inside for each in module.parameters(False)}
        if optimizer is not None:
            eligible &= {parameter for group in optimizer.param_groups for parameter in group["params"]}
        parameters = [[each for each in layer.parameters() if each in eligible] for layer in layers]
        drawable = {index: own for index, own in enumerate(parameters) if own}
        if self.n_layers > len(drawable):
            reason = "" if len(drawable) == len(layers) else " The others are frozen, or not in the optimizer."
            raise OptionError(f"`n_layers` is {self.n_layers}, but the model has {len(drawable)} to train.{reason}")
        return drawable


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _thaw(parameter: Any) -> None:
    if vars(parameter).pop(FROZEN_MARK, False):
        parameter.requires_grad_(True)


def _refuse_unsupported(args: Any, model: Any) -> None:
    if framework := sharding_of(args, model):
        raise OptionError(
            f"LISA cannot run under {framework}, which lays out gradients and optimizer state once for the whole run. "
            "Use one device or DDP."
        )
    if getattr(args, "ddp_static_graph", None):
        raise OptionError("LISA changes the graph at every draw, so it cannot run with `ddp_static_graph`.")


def _let_gradients_reach_layers(args: Any, model: Any) -> None:
    """A reentrant checkpoint computes no gradient at all unless its input wants one, as frozen embeddings' does not."""
    if not hasattr(model, "enable_input_require_grads"):
        return
    is_checkpointed = args.gradient_checkpointing or any(
        vars(module).get("gradient_checkpointing") for module in model.modules()
    )
    if is_checkpointed and not any(each.requires_grad for each in model.get_input_embeddings().parameters()):
        model.enable_input_require_grads()
