"""rankprof as users install it, away from the checkout. These need the package index."""

import os
import shutil
import site
import sys
import zipfile
from pathlib import Path

import pytest
from harness import JOBS, ON_CPU, ROOT, run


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


def test_the_wheel_has_one_top_level_package(sources):
    tops = {name.split("/")[0] for name in zipfile.ZipFile(sources["wheel"]).namelist()}
    assert {top for top in tops if not top.endswith((".dist-info", ".pth"))} == {"rankprof"}


@pytest.mark.parametrize("source", ["wheel", "git", "zip"])
def test_an_install_exports_without_torch_and_runs_the_demo_with_it(sources, source):
    run([sys.executable, "-m", "venv", "env"])
    python, command = (Path("env/bin", name).absolute() for name in ("python", "rankprof"))
    run([python, "-m", "pip", "install", sources[source]])

    assert run([python, "-c", "import torch"], check=False).status == 1
    assert len(run([command, "export", ROOT / "tests/recorded/format-1", "-o", "out"]).stdout.splitlines()) == 5
    refused = run([command, "demo"], check=False)
    assert (refused.status, len(refused.stderr.splitlines())) == (2, 1)

    # This lends the new environment our torch. A folder named in a .pth file has its own .pth files ignored.
    next(Path("env").glob("lib/*/site-packages")).joinpath("torch.pth").write_text(site.getsitepackages()[0])
    assert str(Path("env").absolute()) in run([python, "-c", "import rankprof.hooks as h; print(h.__file__)"]).stdout
    unmarked = run([python, JOBS / "unmarked.py", "memory"], env={**ON_CPU, "RANKPROF": 1})
    assert unmarked.said == ["rankprof: world1, 1 rank on cpu, finished"]
    assert run([command, "demo"], env=ON_CPU).said == [
        "rankprof: dp1-tp1-pp1-cp4-noRC, 4 ranks on cpu, finished",
        "rankprof: wrote rankprof-runs/latest/report.html",
    ]
