"""Data flows one way: hooks, record files, analysis, exporters."""

import ast
import graphlib
import re

import pytest
from harness import ROOT, python

import rankprof
from rankprof.analysis.api_tables import TABLES
from rankprof.settings import VARIABLES

ALLOWED = {
    "hooks": {"hooks", "files", "imports", "redaction", "schema", "settings", "text", "version"},
    "analysis": {"analysis", "redaction", "schema"},
    "exporters": {"exporters", "analysis", "schema", "text", "version"},
}


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("stage", ALLOWED)
def test_a_stage_imports_only_what_comes_before_it(stage):
    names = [name.split(".") for path in (ROOT / stage).rglob("*.py") for name in imports_in(path)]
    assert {stage} <= {parts[1] for parts in names if parts[0] == "rankprof"} <= ALLOWED[stage]
    assert any(parts[0] == "torch" for parts in names) == (stage == "hooks")


HOOK_FOLDERS = (
    "core devices record timing iterations flops training stacks comms rings frameworks monitors session benchmark"
)


ANALYSIS_FOLDERS = (
    "arrays mapping wording kernel_report report tables readers runs figures replay predicting findings jobs "
    "timeline traces"
)


def import_graph():
    """Each of our modules, with those that it imports anywhere: in a function, or only for its types."""
    paths = [path for folder in ("rankprof", *ALLOWED) for path in (ROOT / folder).rglob("*.py")]
    names = {
        ".".join(("rankprof", *path.relative_to(ROOT).with_suffix("").parts)).replace(
            "rankprof.rankprof", "rankprof"
        ): path
        for path in paths
    }
    modules = {name.removesuffix(".__init__"): path for name, path in names.items()}
    return {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports_in(path)} & modules.keys()
        for module, path in modules.items()
    }


def test_the_folders_of_hooks_import_in_one_direction_and_no_modules_form_a_cycle():
    order, graph = HOOK_FOLDERS.split(), import_graph()
    for module, imported in graph.items():
        if module.startswith("rankprof.hooks."):
            folders = [name.split(".")[2] for name in imported if name.startswith("rankprof.hooks.")]
            assert max(map(order.index, folders), default=0) <= order.index(module.split(".")[2]), module
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 200


def test_the_folders_of_analysis_import_in_one_direction():
    order = ANALYSIS_FOLDERS.split()
    for module, imported in import_graph().items():
        if module.startswith("rankprof.analysis.") and (folder := module.split(".")[2]) in order:
            folders = {name.split(".")[2] for name in imported if name.startswith("rankprof.analysis.")}
            assert folders <= set(order[: order.index(folder) + 1]), module


def test_renderers_are_given_plain_results_and_cannot_reach_a_run():
    plain = {
        "report",
        "kernel_report",
        "wording",
        "comparing.changes",
        "comparing.comparison",
        "comparing.sweep",
        "predicting.results",
        "timeline",
        "api_tables",
        "tables.transfers",
    }
    names = {name for module, imported in import_graph().items() if ".exporters" in module for name in imported}
    assert {name.removeprefix("rankprof.analysis.") for name in names if ".analysis." in name} <= plain


def test_the_package_imports_only_the_standard_library_and_a_job_loads_nothing_heavy():
    job = python(
        """
        import sys
        before = set(sys.modules)

        def installed():
            new = (sys.modules[name] for name in set(sys.modules) - before)
            tops = {each.__name__.split(".")[0] for each in new if "-packages" in str(vars(each).get("__file__"))}
            return sorted(tops - {"rankprof"})

        import rankprof
        first = installed()
        import torch
        before = set(sys.modules)
        with rankprof.profile("runs"):
            list(rankprof.iterate(range(5)))
        print(first, [name for name in installed() if name not in ("torch", "numpy", "packaging")])
        """
    )
    assert (job.stdout.splitlines()[-1], "ms per iteration" in job.stderr) == (
        "[] ['msgspec', 'psutil']",
        True,
    )


def test_the_docs_name_every_call_variable_table_and_column():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    columns = [column for names, _ in TABLES.values() for column in names]
    assert [
        name for name in (*rankprof.__all__, *VARIABLES, *TABLES, *columns) if not re.search(rf"`{name}\b", manual)
    ] == []


def test_links_in_the_docs_lead_somewhere():
    for page in (
        ROOT / "README.md",
        ROOT / "CHANGELOG.md",
        ROOT / "tests/devsim/README.md",
        *(ROOT / "docs").glob("*.md"),
    ):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


def test_no_index_holds_an_assignment():
    """Python 3.9 cannot parse one that lacks parentheses, and ruff lets that pass in a tuple."""
    folders = (ROOT / name for name in (*ALLOWED, "rankprof"))
    for path in (path for folder in folders for path in folder.rglob("*.py")):
        indices = (node.slice for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Subscript))
        members = (each for index in indices if isinstance(index, ast.Tuple) for each in index.elts)
        assert not any(isinstance(each, ast.NamedExpr) for each in members), path
