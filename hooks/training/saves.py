"""Times the job's saves, and notes which of them it could resume from."""

from __future__ import annotations

import functools
import io
import itertools
from typing import Any, Callable, NamedTuple

import torch

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.patches import Function, wrap_call
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.iterations.context import Context
from rankprof.schema import CHECKPOINT, Save

_DEEPEST, _MOST_VALUES = 3, 32  # of the containers in which an optimizer's state is looked for


class _Begun(NamedTuple):
    at_ns: int
    has_optimizer: bool


def _holds_optimizer(value: object, depth: int = _DEEPEST) -> bool:
    """An object that gives its own state, as `torch.distributed.checkpoint` allows, may hold anything."""
    if isinstance(value, dict) and any(str(key).startswith("param_groups") for key in value):
        return True
    if hasattr(type(value), "state_dict"):
        return not isinstance(value, torch.nn.Module)
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return depth > 0 and any(_holds_optimizer(each, depth - 1) for each in itertools.islice(inside, _MOST_VALUES))


class Saves:
    def __init__(self, context: Context, is_in_a_part: Callable[[], bool]) -> None:
        self._context, self._is_in_a_part = context, is_in_a_part
        # TorchScript knows `torch.save` by its id.
        operators, unwrapped = loaded("torch.jit._builtins", "_get_builtin_table")(), id(torch.save)
        context.patches.wrap(torch, "save", wrap_call(self._begin_torch_save, self._end))
        if unwrapped in operators:
            operators[id(torch.save)] = operators[unwrapped]
            context.patches.on_undo(functools.partial(operators.pop, id(torch.save), None))

    def attach(self) -> None:
        """Call this again when the job has imported more."""
        for name in ("save", "async_save", "save_state_dict"):
            self.wrap(
                loaded("torch.distributed.checkpoint"),
                name,
                lambda state_dict=None, *_, **__: _holds_optimizer(state_dict),
            )
        # Callers hold their own `save_file`, so we wrap what it calls.
        self.wrap(loaded("safetensors.torch"), "serialize_file", lambda *_, **__: False)

    def wrap(self, owner: Any, name: str, has_optimizer: Callable[..., bool] = lambda *_, **__: True) -> None:
        """Counts each call of a function as one save, and none inside it. `has_optimizer` gets the call's arguments."""

        def make(original: Function) -> Function:
            begin = guarded(lambda *args, **kwargs: self._begin(has_optimizer(*args, **kwargs)))
            return wrap_call(begin, self._end)(original)

        self._context.patches.wrap(owner, name, make)

    @guarded
    def _begin_torch_save(self, obj: object = None, f: object = None, *args: Any, **kwargs: Any) -> _Begun | None:
        """Pickling a tensor saves it to memory. So does a job that uploads its checkpoint, which has an optimizer."""
        has_optimizer = _holds_optimizer(obj)
        return self._begin(has_optimizer) if has_optimizer or not isinstance(f, io.BytesIO) else None

    def _begin(self, has_optimizer: bool) -> _Begun | None:
        if self._is_in_a_part():
            return None
        self._context.detection.other_work_begins()
        begun = _Begun(self._context.recorder.now_ns(), has_optimizer)
        self._context.parts.push(begun, CHECKPOINT)
        return begun

    @guarded
    def _end(self, begun: _Begun, error: BaseException | None, result: object) -> None:
        """A job may be killed just after it has saved, so the line is not left to wait."""
        context, recorder = self._context, self._context.recorder
        if error is not None:
            context.errors.saw(error)
        context.parts.pop(begun)
        if error is None and recorder.writer is not None:
            blocks = not context.tracker.trains_on_another_thread
            recorder.write(Save(begun.at_ns, recorder.now_ns() - begun.at_ns, blocks, begun.has_optimizer))
            recorder.writer.wake()
