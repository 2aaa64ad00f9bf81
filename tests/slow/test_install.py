"""rankprof as users install it, away from the checkout. These need the package index and micromamba."""

import json
import os
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from harness import ON_CPU, ROOT, environment, run
from json_schemas import parsed
from predicting import FILE

from rankprof.cli import COMMANDS
from rankprof.commands import UNDECIDED
from rankprof.commands.schema import NAMES
from rankprof.exporters.files.json_schema import schema_of

RECORDED = ROOT / "tests/recorded/format-1"
# All that a plain install may add to a job's environment: our dependencies, and then theirs.
BROUGHT = {"rankprof", "msgspec", "psutil", "numpy", "jinja2", "plotly", "rich", "arro3-core", "arro3-io", "tomli"}
BROUGHT |= {"markupsafe", "narwhals", "packaging", "markdown-it-py", "mdurl", "pygments", "typing-extensions"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A commit of the working tree, and what can be made from it."""
    folder = tmp_path_factory.mktemp("sources")
    tree = folder / "tree"
    for name in run(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], ROOT).stdout.split("\0"):
        if name and os.path.lexists(ROOT / name):
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tree / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (
        ["init"],
        ["add", "."],
        ["commit", "-m", "tree"],
        ["archive", "--prefix=rankprof/", "-o", "../source.zip", "HEAD"],
    ):
        run([*git, *command], tree)
    run([sys.executable, "-m", "build", "--outdir", folder], tree)  # the wheel is built from the sdist
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+file://{tree}", "zip": folder / "source.zip"}


def packages(python):
    listed = json.loads(run([python, "-m", "pip", "list", "--format", "json"]).stdout)
    return {each["name"].lower().replace("_", "-"): each["version"] for each in listed}


def install(base_python, source):
    """Installs on top of a Python's packages, in a folder of its own. Returns that folder's `bin`."""
    is_bare = base_python == sys.executable
    run([base_python, "-m", "venv", "env", *["--system-site-packages"] * (not is_bare)])
    folder = Path("env/bin").absolute()
    before = packages(folder / "python")
    run([folder / "python", "-m", "pip", "install", source])
    after = packages(folder / "python")
    assert before.items() <= after.items()
    assert "rankprof" in after.keys() - before.keys() <= BROUGHT
    return folder


def run_the_commands_that_read(folder, record):
    """Returns their names."""
    Path("grid.toml").write_text(FILE)
    command = folder / "rankprof"
    for name, *arguments in (with_json := [["report", record], ["predict", "grid.toml"], ["compare", record, record]]):
        text, as_json = (run([command, name, *arguments, *form], check=False) for form in ([], ["--json"]))
        assert text.status == as_json.status in (0, UNDECIDED), text.stderr
        parsed(name, as_json.stdout)
    others = [
        ["report", record, "--html", "page.html"],
        ["goodput", record],
        ["list", record],
        ["top", record, "--once"],
        ["timeline", record],
        ["export", record, "--parquet", "-o", "out"],
    ]
    for arguments in others:
        run([command, *arguments])
    assert "Plotly" in Path("page.html").read_text()
    assert Path("out/transfers.parquet").read_bytes().startswith(b"PAR1")
    for name in NAMES:
        assert json.loads(run([command, "schema", name]).stdout)["$defs"].keys() == schema_of(name)["$defs"].keys()
    return {"schema", *(name for name, *_ in with_json + others)}


def test_the_wheel_has_one_top_level_package(sources):
    tops = {name.split("/")[0] for name in zipfile.ZipFile(sources["wheel"]).namelist()}
    assert {top for top in tops if not top.endswith((".dist-info", ".pth"))} == {"rankprof"}


def test_the_wheel_has_every_file_of_the_source_and_no_others(sources):
    listing = ["git", "ls-files", "rankprof", "hooks", "analysis", "exporters"]
    tree = sources["wheel"].with_name("tree")
    names = [name for name in run(listing, tree).stdout.splitlines() if not (tree / name).is_symlink()]
    packed = {name for name in zipfile.ZipFile(sources["wheel"]).namelist() if name.startswith("rankprof/")}
    assert packed == {f"rankprof/{name.removeprefix('rankprof/')}" for name in names}


def test_without_torch_an_install_reads_records_and_refuses_the_demo(sources):
    folder = install(sys.executable, sources["zip"])
    run_the_commands_that_read(folder, shutil.copytree(RECORDED, "runs/old"))
    refused = run([folder / "rankprof", "demo"], check=False)
    assert (refused.status, len(refused.stderr.splitlines())) == (2, 1)
    extras = run([folder / "python", "-m", "pip", "install", "--dry-run", f"{sources['wheel']}[parquet,test]"])
    assert "does not provide" not in extras.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("job", ["oldest-job", "newest-job"])
def test_an_install_changes_none_of_a_jobs_packages_and_runs_every_command(sources, job, source):
    folder = install(environment(job) / "python", sources[source])
    python, command = folder / "python", folder / "rankprof"
    assert str(folder.parent) in run([python, "-c", "import rankprof.hooks as h; print(h.__file__)"]).stdout
    # pip passes over a file that this Python cannot compile.
    run([python, "-m", "compileall", "-q", *folder.parent.glob("lib/*/site-packages/rankprof")])

    shutil.copytree(ROOT / "examples", "examples")
    torchrun = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node"]
    trained = run([*torchrun, 2, "examples/train.py", "--iterations", 12], env={**ON_CPU, "RANKPROF": 1})
    assert [line.partition(", ")[2] for line in trained.said] == ["2 ranks on cpu, finished"]
    ran = run_the_commands_that_read(folder, "rankprof-runs/latest")

    assert "only a running job" in run([command, "capture", "rankprof-runs"], check=False).stderr
    assert "torch." in run([command, "doctor", "--names"]).stdout
    sweep = shlex.join(map(str, [*torchrun, "{ranks}", "examples/train.py"]))
    Path("one.toml").write_text(f"command = {json.dumps(sweep)}\nranks = 1\niterations = 3\n[grid]\ndp = [1]\n")
    run([command, "sweep", "one.toml"], env=ON_CPU)
    assert "rankprof: wrote rankprof-runs/latest/report.html" in run([command, "demo"], env=ON_CPU).said
    assert ran | {"capture", "doctor", "sweep", "demo"} == set(COMMANDS)
