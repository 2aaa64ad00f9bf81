"""What we know about each model that the job calls."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch import nn

# The only child of DDP, FSDP, DeepSpeed's engine, a checkpoint wrapper or a compiled module.
_WRAPPED = ("module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
# Arguments of these names hold tokens for certain. Other integer inputs may be anything.
_TOKEN_ARGUMENTS = ("input_ids", "tokens")
_DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}


# Modules override the methods that list their contents, or even hide them: Megatron's DDP has a list called `buffers`.
def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, child) for name, child in module._modules.items() if child is not None]


def submodules(module: nn.Module) -> Iterator[nn.Module]:
    """The module and all that it holds, each once."""
    seen, waiting = set(), [module]
    while waiting:
        each = waiting.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting += (child for _, child in reversed(children(each)))


def parameters(module: nn.Module) -> Iterator[torch.Tensor]:
    return (each for part in submodules(module) for each in part._parameters.values() if each is not None)


def buffers(module: nn.Module) -> Iterator[torch.Tensor]:
    return (each for part in submodules(module) for each in part._buffers.values() if each is not None)


def wrappers(module: nn.Module) -> Iterator[nn.Module]:
    """The module, what it wraps, and so on down to the model itself."""
    yield module
    held = children(module)
    if len(held) == 1 and held[0][0] in _WRAPPED:
        yield from wrappers(held[0][1])


def unwrapped(module: nn.Module) -> nn.Module:
    return list(wrappers(module))[-1]


def trainable_bytes(modules: list[nn.Module]) -> int:
    """This rank's share of them."""
    own = {id(each): each for module in modules for each in parameters(module) if each.requires_grad}
    shares = (getattr(each, "_local_tensor", each) for each in own.values() if not nn.parameter.is_lazy(each))
    return sum(each.numel() * each.element_size() for each in shares)


def is_compiled(module: nn.Module) -> bool:
    """Whether any of it has gone through `torch.compile`, or through `Module.compile`."""
    return any(
        type(each).__name__ == "OptimizedModule" or vars(each).get("_compiled_call_impl") is not None
        for each in submodules(module)
    )


def first_matrix_layer(module: nn.Module) -> nn.Module | None:
    """A layer that shows what the model computes in. Embeddings and norms often keep more precision."""
    for layer in submodules(module):
        weight = dict(layer._parameters.items()).get("weight")
        if weight is not None and weight.ndim != 1 and "Embedding" not in type(layer).__name__:
            return layer
    return None


def dtype_in_use(layer: nn.Module) -> str | None:
    """Under autocast, that is not the weights'."""
    weight = next((each for each in parameters(layer) if each.is_floating_point()), None)
    if weight is None:
        return None
    dtype, kind = weight.dtype, weight.device.type
    if hasattr(torch, "get_autocast_dtype"):
        if kind != "meta" and torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)
    elif kind == "cpu" and torch.is_autocast_cpu_enabled():
        dtype = torch.get_autocast_cpu_dtype()
    elif kind == "cuda" and torch.is_autocast_enabled():
        dtype = torch.get_autocast_gpu_dtype()
    elif kind == "npu" and (api := getattr(torch, kind)).is_autocast_enabled():
        dtype = api.get_autocast_dtype()
    return _DTYPES.get(dtype, str(dtype).removeprefix("torch."))


class Model:
    """A module with parameters that the job calls from outside any other. It may be called through wrappers or not."""

    def __init__(self, module: nn.Module) -> None:
        self._inner = weakref.ref(unwrapped(module))
        self.outer = weakref.ref(module)
        self.trained = False
        self.dtype: str | None = None  # in training, or else in the first phase that it ran in
        self.dtype_phase: str | None = None
        self.output_on_cpu: bool | None = None  # None until a call has returned
        self._trainable = False
        self._first_argument = ""
        with contextlib.suppress(TypeError, ValueError, AttributeError):  # compiled code may have no signature
            self._first_argument = next(iter(inspect.signature(unwrapped(module).forward).parameters), "")
        self.takes_tokens_first = self._first_argument in _TOKEN_ARGUMENTS

    @property
    def module(self) -> nn.Module | None:
        outer = self.outer()
        return self._inner() if outer is None else outer

    @property
    def trainable(self) -> bool:
        if not self._trainable and (module := self.module) is not None:
            self._trainable = any(parameter.requires_grad for parameter in parameters(module))
        return self._trainable

    @property
    def in_training_mode(self) -> bool:
        return bool(getattr(self._inner(), "training", False))

    def tokens_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        for name in _TOKEN_ARGUMENTS:
            value = args[0] if args and name == self._first_argument else kwargs.get(name)
            if type(value) is torch.Tensor and value.dtype in (torch.int32, torch.int64) and value.dim() in (1, 2):
                return value.numel()
        return None


class Models:
    def __init__(self) -> None:
        self.any_called = False
        self.held_on: dict[int, None] = {}  # the indices of the accelerators that have held any
        self._known: dict[int, Model] = {}  # by the id of the innermost module
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._latest_optimizer: Callable[[], object] = lambda: None

    def saw_optimizer(self, optimizer: object) -> None:
        if self._latest_optimizer() is not optimizer:
            self.optimizers[id(optimizer)], self._latest_optimizer = optimizer, weakref.ref(optimizer)

    def get(self, module: nn.Module) -> Model:
        self.any_called, inner = True, unwrapped(module)
        model = self._known.get(id(inner))
        if model is None or model._inner() is not inner:
            self._known = {key: known for key, known in self._known.items() if known._inner() is not None}
            model = self._known[id(inner)] = Model(module)
        outer = model.outer()
        if outer is None or any(wrapper is outer for wrapper in wrappers(module)):
            model.outer = weakref.ref(module)
        return model

    def alive(self) -> list[tuple[Model, nn.Module]]:
        """Each model with its outermost wrapper. Those that have trained come first."""
        pairs = [(model, model.module) for model in list(self._known.values())]
        return sorted(
            ((model, each) for model, each in pairs if each is not None), key=lambda pair: not pair[0].trained
        )
