"""Imports one real module of TransformerEngine. Its compiled parts are absent, so every other module is a stand-in."""

import enum
import importlib.util
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist

ROOT = Path(importlib.util.find_spec("transformer_engine").origin).parent.parent
ABSENT = type("Absent", (), {})
# What the real modules need of the others while they are imported, or test with `isinstance`.
MEMBERS = {
    "jit_fuser": lambda function: function,
    "CPLoadBalancingStrategy": enum.Enum("CPLoadBalancingStrategy", "DUAL_CHUNK_SWAP NO_LOAD_BALANCE"),
    "dist_group_type": dist.ProcessGroup,
    **dict.fromkeys(("Float8Tensor", "Float8TensorStorage", "QuantizedTensorStorage", "QuantizedTensor"), ABSENT),
    "TransformerEngineBaseModule": ABSENT,
    "torch_version": lambda: (2, 14, 0),
    "_ub_communicators": None,
}


class _StandIns:
    def __init__(self, real):
        self.real = real

    def find_spec(self, name, path=None, target=None):
        if name == self.real:
            return importlib.util.spec_from_file_location(name, ROOT / f"{name.replace('.', '/')}.py")
        if name.startswith("transformer_engine"):
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(**MEMBERS)

    def exec_module(self, module):
        pass


def import_real(name):
    sys.meta_path.insert(0, _StandIns(name))
    return importlib.import_module(name)
