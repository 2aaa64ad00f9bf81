"""Which frames of a stack are the user's."""

import pytest

from rankprof.analysis.tables.frames import site_of
from rankprof.schema import Frame


@pytest.mark.parametrize("project", ["/home/me/job", "/home/me/torch", "/data/torch/examples"])
@pytest.mark.parametrize(
    "packages",
    [
        "/venv/lib/python3.11/site-packages",
        "/opt/conda/envs/torch/lib/python3.12/site-packages",
        "/opt/torch/.venv/lib/python3.12/site-packages",
        "/opt/python3/lib/python3.12/site-packages",
        "/usr/lib/python3/dist-packages",
    ],
)
@pytest.mark.parametrize("checkout", [None, "/src/pytorch"])
def test_the_names_of_the_folders_above_do_not_matter(project, packages, checkout):
    own, library = Frame(f"{project}/train.py", 1, "step"), Frame(f"{packages}/transformers/masks.py", 2, "mask")
    torch = Frame(f"{checkout or packages}/torch/nn/functional.py", 3, "linear")
    python = Frame(f"{packages.rpartition('/')[0]}/contextlib.py", 4, "inner")
    outer = library._replace(function="forward")
    assert site_of([own, torch, outer, torch, library, python, torch]) == (own, library)
    assert site_of([own, python, torch]) == (own, torch)
    assert site_of([library, torch]) == (library, torch)
