"""Every example in the README and the manual runs, and the output that is shown is real."""

import argparse
import doctest
import re
from pathlib import Path

import manual
import pytest
from harness import JOBS, ON_CPU, ROOT, SLOW, python, timing

from rankprof import cli


@pytest.mark.parametrize("page", [page for page in manual.PAGES if manual.blocks(page)], ids=lambda page: page.stem)
@timing
def test_the_examples_of_a_page_work_in_their_order(page):
    if not all(path.exists() for path in manual.public_data(page)):
        pytest.skip("the public data in ../shared is absent")
    manual.prepare(page, ".")
    for block in manual.blocks(page):
        if block.starts_jobs and not SLOW:
            pytest.skip("the rest of the page starts jobs, which is slow; scripts/check-all runs it")
        elif test := block.note("run by"):
            assert (ROOT / test).exists()
        elif name := block.note("saved as"):
            Path(name).write_text(block.text)
        elif path := block.note("part of"):
            assert manual.matches(f"...\n{block.text}...\n", (ROOT / path).read_text(), figures_vary=False)
        elif block.language in ("console", "sh"):
            for command, shown, real in manual.run_commands(block, "."):
                is_real = shown is None or manual.matches(shown, real, "figures vary" in block.notes)
                assert is_real, f"{command} printed this; scripts/update_manual.py may mend the page\n{real}"
        elif block.language == "python":
            python(f"{(JOBS / 'manual_names.py').read_text()}\n{block.text}", env=ON_CPU)
        elif block.language == "pycon":
            example = doctest.DocTestParser().get_doctest(block.text, {}, page.name, None, 0)
            assert doctest.DocTestRunner().run(example) == (0, block.text.count(">>>"))
        else:
            assert "diagram" in block.notes, f"nothing runs this block:\n{block.text}"


def test_shown_output_must_be_the_real_one_but_for_gaps_and_figures_that_vary():
    real = "Rank 2 is slow.\n  took 12.5 ms\nend\n"
    assert manual.matches("Rank 2 is slow.\n...\n", real, False)
    assert manual.matches("...\n  took 9.25 ms\n...\n", real, True)
    assert not manual.matches("...\n  took 9.25 ms\n...\n", real, False)
    assert not manual.matches("Rank 2 is fast.\n...\n", real, True)
    assert not manual.matches("Rank 2 is slow.\n", real, True)


def test_the_reference_has_every_command_and_option_and_no_others():
    sections = re.findall(r"^## rankprof (\w+)\n(.*?)(?=^## |\Z)", (ROOT / "docs/commands.md").read_text(), re.M | re.S)
    documented = {name: set(re.findall(r"(?<=[` ])--?[a-z][a-z-]*", text)) for name, text in sections}
    (commands,) = (each.choices for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction))
    assert documented == {name: set(each._option_string_actions) - {"-h", "--help"} for name, each in commands.items()}
