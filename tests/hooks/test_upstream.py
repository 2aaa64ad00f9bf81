"""The table of private names is complete, and a name that is missing costs one feature."""

import ast
import re
import sys

import pytest
import torch
import torch.distributed as dist
from harness import ON_CPU, ROOT, exported, rows, run, torchrun

import rankprof

TABLE = set(re.findall(r"\w+", (ROOT / "hooks/core/upstream.txt").read_text()))
OF_TUPLES = {"_asdict", "_fields", "_make", "_replace"}


def test_the_table_has_every_private_name_that_the_hooks_use():
    paths = [
        *(ROOT / "hooks").rglob("*.py"),
        *(ROOT / "rankprof").glob("*.py"),
        *(ROOT / "rankprof/doctor").glob("*.py"),
    ]
    ours, used = {"_RANKPROF_RAISE", "_running", "_cuda_"}, set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Attribute):
            (ours if getattr(node.value, "id", None) == "self" else used).add(node.attr)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            used.update(str(node.value).split("."))
        elif isinstance(node, ast.JoinedStr) and re.fullmatch(r"f'_\{[\w.]+\}_\w+'", text := ast.unparse(node)):
            used.add(re.sub(r"\{.*\}", "cuda", text[2:-1]))
        if isinstance(node, ast.JoinedStr):
            ours.update(part.value for part in node.values if isinstance(part, ast.Constant))
    private = {name for name in used if re.match(r"_[A-Za-z]", name)} - ours - OF_TUPLES
    assert "_current_graph_task_id" in private
    assert private - TABLE == set()


@pytest.mark.skipif(torch.__version__ < "2.3", reason="its functional collectives call the process group's methods")
def test_every_collective_of_torch_is_one_that_we_follow():
    source = "".join(path.read_text() for path in (ROOT / "hooks/comms").glob("*.py"))
    known = set(re.findall(r'"(\w+)"', source))
    methods = {name for name in dir(dist.ProcessGroup) if "Work" in (getattr(dist.ProcessGroup, name).__doc__ or "")}
    registered = (name.partition(".")[0].split("::") for name in torch._C._dispatch_get_all_op_names())
    operators = {name for space, name in registered if space.startswith("_c10d_functional")}
    assert len(methods) > 15 and len(operators) > 10
    assert (methods | operators) - known - {"_wrap_tensor_autograd", "_register_on_completion_hook"} == set()


TRAINING = """
    import planted, torch
    planted.start()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    planted.finish()
"""
# It deletes the names as torch's import ends, which is just before rankprof starts.
DELETING = """
import sys

def delete(event, arguments):
    if event == "import" and arguments[0].startswith("rankprof.hooks") and NAMES:
        import torch
        while NAMES:
            exec(f"del {NAMES.pop()}")

NAMES = %r
sys.addaudithook(delete)
"""


def without(names, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(DELETING % names)
    return {**ON_CPU, "PYTHONPATH": f"{tmp_path / 'site'}:{ROOT / 'tests/jobs'}"}


def test_missing_names_turn_off_their_features_and_no_other(tmp_path):
    lost = {
        "torch._C._current_graph_task_id": "the backward time of modules",
        "torch._C._dispatch_keyset_full_after": "each of DDP's buckets",
        "torch._C._autograd._profiler_enabled": "captures",
    }
    job = torchrun(2, TRAINING, env={**without(list(lost), tmp_path), "RANKPROF": 1, "RANKPROF_CAPTURE": 99})
    for name, feature in lost.items():
        assert job.said.count(f"rankprof: not recording {feature}, as this torch has no {name}") == 2
    assert len(exported("rankprof-runs")) == 3
    recorded = rankprof.load("rankprof-runs")
    assert (recorded.config, len(rows(recorded, "iterations", finished=True))) == ("dp2-tp1-pp1-cp1-noRC", 10)
    assert all(row["backward_ms"] > 0 for row in rows(recorded, "iterations"))
    assert {(row["forward_ms"] > 0, row["backward_ms"]) for row in rows(recorded, "modules")} == {(True, None)}


def test_without_a_name_that_every_hook_needs_the_job_runs_unprofiled(tmp_path):
    env = {**without(["torch._C._current_graph_task_id", "torch._C._current_autograd_node"], tmp_path), "RANKPROF": 1}
    job = run([sys.executable, "-c", "import torch; torch.ones(1, requires_grad=True).sum().backward()"], env=env)
    assert job.said == ["rankprof: not recording anything, as this torch has no torch._C._current_graph_task_id"]


def test_the_doctor_lists_the_names_and_finds_only_the_deleted_one_missing(tmp_path):
    job = run(
        [sys.executable, "-m", "rankprof", "doctor", "--names"],
        env=without(["torch._C._current_graph_task_id"], tmp_path),
    )
    assert re.findall(r"^MISSING +\w+ +(\S+)", job.stdout, re.MULTILINE) == ["torch._C._current_graph_task_id"]
    assert re.search(r"^present +patches +torch.nn.Module.__call__ +2.1 ", job.stdout, re.MULTILINE)
