"""What the callbacks need to know about the other processes of a run."""

import gc
from typing import Any, TypeVar

import torch
from accelerate.state import AcceleratorState
from torch.nn.parallel import DistributedDataParallel

Value = TypeVar("Value")


def sharding_of(args: Any, model: Any) -> str | None:
    """The framework that splits the model or its optimizer between ranks, if there is one."""
    launched_as = str(AcceleratorState._shared_state.get("distributed_type"))
    classes = {type(module).__name__ for module in model.modules()}
    if getattr(args, "deepspeed", None) or "DEEPSPEED" in launched_as:
        return "DeepSpeed"
    if getattr(args, "fsdp", None) or "FSDP" in launched_as:
        return "FSDP"
    if any(name.startswith(("FSDP", "FullyShardedDataParallel")) for name in classes):
        return "FSDP"
    return "Neuron" if type(args).__module__.startswith("optimum.neuron") else None


def wait_for_all(args: Any) -> None:
    if (state := getattr(args, "distributed_state", None)) is not None:
        state.wait_for_everyone()


def from_first_rank(args: Any, value: Value) -> Value:
    """The first rank's `value`. XLA cannot send objects, so there each rank keeps its own."""
    values = [value]
    if args.world_size > 1 and torch.distributed.is_initialized() and torch.distributed.get_backend() != "xla":
        torch.distributed.broadcast_object_list(values)
    return values[0]


def ddp_wrappers(model: Any) -> list[Any]:
    """The Trainer hands callbacks the bare model, and nothing leads from a module to its wrapper."""
    if not torch.distributed.is_initialized():
        return []
    wrappers = [each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)]
    first = next(model.parameters())
    return [wrapper for wrapper in wrappers if any(parameter is first for parameter in wrapper.parameters())]


def reduce_trainable_only(wrapper: Any) -> None:
    """Makes DDP hold and exchange the gradients of the parameters that are trainable now.

    DDP fixes that set when it is built, and again when it is unpickled, which is the one way to repeat it in place.
    """
    hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
    wrapper.__setstate__(wrapper.__getstate__())
    for hook, state in hooks:
        wrapper.register_comm_hook(state, hook)
