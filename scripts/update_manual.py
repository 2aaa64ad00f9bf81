"""Runs the commands in pages of the manual, and puts their real output in place of any that no longer matches.

    $(scripts/environment cpu)/python scripts/update_manual.py PAGE...

Output that ends in a line of `...` keeps as many paragraphs as it had. Read the result before you commit it.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

import manual


def updated(shown: str, real: str, figures_vary: bool) -> str:
    if shown != "...\n" and manual.matches(shown, real, figures_vary):
        return shown
    if shown.endswith("...\n"):
        return "\n\n".join(real.split("\n\n")[: shown.count("\n\n") + 1]).rstrip("\n") + "\n...\n"
    return real


def update(page: Path, folder: str) -> None:
    manual.prepare(page, folder)
    text, changes = page.read_text(), []
    for block in manual.blocks(page):
        if name := block.note("saved as"):
            Path(folder, name).write_text(block.text)
        elif block.language in ("console", "sh") and not block.note("run by"):
            results, vary = manual.run_commands(block, folder), "figures vary" in block.notes
            if block.language == "console":
                changes.append((block.span, "".join(f"$ {line}\n{updated(*both, vary)}" for line, *both in results)))
    for (start, end), new in reversed(changes):
        text = text[:start] + new + text[end:]
    page.write_text(text)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            update(Path(argument), scratch)
