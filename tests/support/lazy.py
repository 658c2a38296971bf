"""Between arrays and lazy tensors."""

import torch

from optimum_ckpt.core.dtypes import BY_NAME
from optimum_ckpt.core.tensors import Constant

from .outputs import bits


def lazy(values):
    tensor = torch.as_tensor(values)
    dtype = BY_NAME[str(tensor.dtype).removeprefix("torch.")]
    return Constant(dtype, tuple(tensor.shape), bits(tensor).numpy().tobytes())


def to_torch(tensor):
    raw = torch.from_numpy(tensor.read().reshape(-1).view("u1"))
    dtype = getattr(torch, tensor.dtype.name)
    return raw.view(dtype).reshape(tensor.shape) if tensor.size else torch.empty(tensor.shape, dtype=dtype)
