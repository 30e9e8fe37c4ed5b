"""A second device for machines without one. It computes on the CPU, but keeps CUDA's rules.

Its tensors say that they are on "meta". They mix with CPU tensors only as CUDA's do (scalars,
indices and copies), and NumPy refuses them.
"""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
MAY_MIX = {"copy_", "index", "index_put", "index_put_", "_index_put_impl_"}
FROM_DATA = torch.tensor, torch.as_tensor, torch.Tensor.new_tensor


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        layout = {"strides": real.stride(), "storage_offset": real.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, real.shape, dtype=real.dtype, device=DEVICE, **layout
        )
        self.real_data = real
        return self

    def __repr__(self):
        return f"Elsewhere({self.real_data})"

    def tolist(self):
        return self.real_data.tolist()

    def __format__(self, spec):
        return format(self.real_data, spec)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update({k: v for k, v in vars(self).items() if k != "real_data"})
        return copy

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def dispatch(func, args, kwargs):
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    there, name = any(isinstance(t, Elsewhere) for t in tensors), func.overloadpacket.__name__
    here = any(t.ndim and not isinstance(t, Elsewhere) for t in tensors)
    indexed_from_there = "index" in name and there and not isinstance(args[0], Elsewhere)
    if there and here and name not in MAY_MIX or indexed_from_there:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}.")
    if kwargs.get("device") is not None:
        there, kwargs = kwargs["device"] == DEVICE, kwargs | {"device": torch.device("cpu")}
    real_args, real_kwargs = tree_map_only(Elsewhere, lambda t: t.real_data, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    if name.endswith("_"):
        if torch.Tag.inplace_view in func.tags and there:  # the wrapper's shape must follow
            with torch._C._DisableTorchDispatch():
                func(*args, **kwargs)
        return args[0]
    return tree_map_only(torch.Tensor, Elsewhere, result) if there else result


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


class _FromData(TorchFunctionMode):
    """Torch drops the data of tensors that are made on "meta", also of lists used as indices."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.new_tensor:
            kwargs = {"dtype": args[0].dtype, "device": args[0].device} | kwargs
            func, args = torch.tensor, args[1:]
        if func in FROM_DATA and torch.device(kwargs.get("device") or "cpu") == DEVICE:
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(_as_index(i) if isinstance(i, list) else i for i in index)
            values = (v if torch.is_tensor(v) else _as_value(v, args[0]) for v in args[2:])
            args = (args[0], index, *values)
        return func(*args, **kwargs)


def _as_index(items):
    return torch.tensor(items, dtype=None if items else torch.long)


def _as_value(number, like):
    return torch.tensor(number, dtype=like.dtype).to(DEVICE)


@contextlib.contextmanager
def elsewhere():
    with _FromData(), _Factories():
        yield DEVICE
