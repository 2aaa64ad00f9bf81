"""What we know about each model that the job calls."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from rankprof.hooks.core.stacks import calling_frames
from rankprof.hooks.core.tensors import is_fake, stored_items

# The only child of DDP, FSDP, DeepSpeed's engine, a checkpoint wrapper or a compiled module.
_WRAPPED = ("module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
_MAX_DESCRIBED_INPUTS = 16
_DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}


# Modules override the methods that list their contents, or even hide them: Megatron's DDP has a list called `buffers`.
def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, child) for name, child in module._modules.items() if child is not None]


def submodules(module: nn.Module) -> Iterator[nn.Module]:
    """The module and all that it holds, each once."""
    seen, waiting = set(), list[Any]([module])
    while waiting:
        each = waiting.pop()
        if each is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting += reversed(each._modules.values())


def parameters(module: nn.Module) -> Iterator[torch.Tensor]:
    return (each for part in submodules(module) for each in part._parameters.values() if each is not None)


def is_frozen_script(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training")


def has_weights(module: nn.Module) -> bool:
    """Quantisation packs the weights into other objects, and freezing a TorchScript module makes them constants."""
    return next(parameters(module), None) is not None or any(
        type(each).__module__.startswith("torch.ao.nn.quantized") or is_frozen_script(each)
        for each in submodules(module)
    )


def wrappers(module: nn.Module) -> Iterator[nn.Module]:
    """The module, what it wraps, and so on down to the model itself."""
    yield module
    held = children(module)
    if len(held) == 1 and held[0][0] in _WRAPPED:
        yield from wrappers(held[0][1])


def unwrapped(module: nn.Module) -> nn.Module:
    return list(wrappers(module))[-1]


def trainable_bytes(modules: list[nn.Module]) -> int:
    """The size of this rank's share of the trainable parameters."""
    own = {id(each): each for module in modules for each in parameters(module) if each.requires_grad}
    shares = (getattr(each, "_local_tensor", each) for each in own.values() if not nn.parameter.is_lazy(each))
    return sum(each.numel() * each.element_size() for each in shares)


def is_compiled(module: nn.Module) -> bool:
    """Whether any of it has gone through `torch.compile`, or through `Module.compile`."""
    return any(
        type(each).__name__ == "OptimizedModule" or vars(each).get("_compiled_call_impl") is not None
        for each in submodules(module)
    )


def is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or type(module).__name__.endswith("ParallelEmbedding")


def first_matrix_layer(module: nn.Module) -> nn.Module | None:
    """A layer that shows what the model computes in. Embeddings and norms often keep more precision."""
    for layer in submodules(module):
        weight = dict(layer._parameters.items()).get("weight")
        if weight is not None and weight.ndim != 1 and "Embedding" not in type(layer).__name__:
            return layer
    return None


def dtype_in_use(layer: nn.Module) -> str | None:
    """The dtype that the layer computes in. Under autocast, it differs from that of its weights."""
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
    """A module with weights that the job calls from outside any other. It may be called through wrappers or not."""

    def __init__(self, module: nn.Module) -> None:
        self._inner = weakref.ref(unwrapped(module))
        self.outer = weakref.ref(module)
        self.trained = False  # it has had a forward with gradients
        self.trains_in_eval_mode = False  # it was in that mode in the latest such forward
        self.updated = False  # an optimizer has stepped since then
        self.step_count_at_first_forward: int | None = None
        self.step_count_at_first_use: int | None = None  # a forward that was no training
        self.labels_in_eval_mode = False  # it runs in that mode on a training batch, before it trains on it
        self.takes_tokens = False
        # The arguments that its embeddings look up, each with by how much it is cut short first. None until it has run.
        self.looked_up: dict[Any, int] | None = None
        self.likely_tokens: dict[Any, int] = {}  # stands in for those, if no lookup can be seen
        self.dtype: str | None = None  # in training, or else in the first phase that it ran in
        self.dtype_phase: str | None = None
        self.output_on_cpu: bool | None = None  # None until a call has returned
        self.training_callers: set[CodeType] = set()  # the code that was running at its first training forward
        self._trainable = False
        self._argument_names: list[str] = []
        with contextlib.suppress(TypeError, ValueError, AttributeError):  # compiled code may have no signature
            signature = inspect.signature(unwrapped(module).forward).parameters.values()
            self._argument_names = [each.name for each in signature if each.kind != each.VAR_POSITIONAL]

    @property
    def module(self) -> nn.Module | None:
        outer = self.outer()
        return self._inner() if outer is None else outer

    @property
    def trainable(self) -> bool:
        if not self._trainable and (module := self.module) is not None:
            self._trainable = any(each.requires_grad and not is_fake(each) for each in parameters(module))
        return self._trainable

    @property
    def in_eval_mode(self) -> bool:
        return not getattr(self._inner(), "training", False)

    @property
    def gets_gradients(self) -> bool:
        """Of a forward that begins now. A reentrant checkpoint turns them off, and computes them in backward.

        It is an `autograd.Function`, whose forward turns forward-mode gradients off too. `torch.no_grad` does not.
        """
        if torch.is_grad_enabled():
            return True
        return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled() or self.in_eval_mode)

    def _submodules(self) -> list[nn.Module]:
        return [] if (module := self.module) is None else list(submodules(module))

    @functools.cached_property
    def has_embedding(self) -> bool:
        return any(map(is_embedding, self._submodules()))

    @functools.cached_property
    def size(self) -> int:
        """The number of its parameters that this rank holds."""
        own = () if (module := self.module) is None else parameters(module)
        return sum(each.numel() for each in own if not nn.parameter.is_lazy(each))

    @functools.cached_property
    def is_encoder_decoder(self) -> bool:
        configs = (vars(each).get("config") for each in self._submodules())
        return any(getattr(config, "is_encoder_decoder", None) is True for config in configs)

    @functools.cached_property
    def methods(self) -> set[CodeType]:
        """The code of methods such as `generate`, through which a job runs the model without calling it."""
        classes = {base for each in self._submodules() for base in type(each).__mro__ if base is not nn.Module}
        functions = (each for base in classes for each in vars(base).values() if type(each) is FunctionType)
        return {getattr(inspect.unwrap(each), "__code__", each.__code__) for each in functions} - self.training_callers

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mapping[Any, Any]:
        """The arguments of a call, by name. A model may also take a whole batch as one mapping."""
        if not args:
            return kwargs
        if type(args[0]) is not torch.Tensor and isinstance(args[0], Mapping):
            return stored_items(args[0])
        return {**dict(zip(self._argument_names or ["input"], args)), **kwargs}

    def describe(self, arguments: Mapping[Any, Any]) -> dict[str, Any]:
        """A sharded parameter counts whole, where its tensor says how large that is. Under FSDP1 none does."""
        module = self.module
        assert module is not None
        own = {id(each): each for each in parameters(module) if not nn.parameter.is_lazy(each)}
        sizes = (vars(each).get("ds_numel", each.numel()) for each in own.values())
        is_flattened = any(type(each).__name__ == "FullyShardedDataParallel" for each in self._submodules())
        tensors = [
            (name, each) for name, each in arguments.items() if type(each) is torch.Tensor and not each.is_nested
        ]
        shapes = {str(name)[:100]: list(each.shape) for name, each in tensors[:_MAX_DESCRIBED_INPUTS]}
        return {
            "model": type(self._inner()).__name__,
            "parameters": None if is_flattened else sum(sizes),
            "batch": shapes,
            "has_embedding": self.has_embedding,
        }


class Models:
    def __init__(self) -> None:
        self.any_called = False
        self.held_on: dict[int, None] = {}  # the indices of the accelerators that have held a model
        self._known: dict[int, Model] = {}  # by the id of the innermost module
        self.trained_count = 0
        # The code, line and offset of each call that led to the first training forward, outermost first.
        self.forward_callers: list[tuple[CodeType, int, int]] = []

    def start_training(self, model: Model) -> None:
        model.trained, model.training_callers = True, {frame.f_code for frame in calling_frames()}
        if not self.forward_callers:
            self.forward_callers = [(each.f_code, each.f_lineno, each.f_lasti) for each in calling_frames()][::-1]
        self.trained_count = sum(each.trained for each, _ in self.alive())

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
