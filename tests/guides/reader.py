"""Follows a guide as its reader would: saves the files that it shows, and runs its commands."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.cli.test_commands import invoke

GUIDES = Path(__file__).parents[2] / "docs/guides"
_BLOCK = re.compile(r"(?:as `([\w.]+)`:\n\n)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def follow(guide, instead=None, smaller=()):
    """In the working directory. Returns what each of raycap's commands printed, by its line.

    `instead` maps a command to a function that stands for it. `smaller` has replacements for the files' text.
    """
    printed, unused = {}, {old for old, _ in smaller}
    for file, language, text in _BLOCK.findall((GUIDES / guide).read_text()):
        if file:
            for old, new in smaller:
                unused -= {old} if old in text else set()
                text = text.replace(old, new)
            Path(file).write_text(text)
            continue
        assert language == "sh", f"The guide does not say where to save this:\n{text}"
        for line in text.replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line)
            if line in (instead or {}):
                instead[line]()
            elif program == "python":
                subprocess.run([sys.executable, *arguments], check=True)
            else:
                assert program == "raycap"
                result = invoke(*arguments)
                assert result.exit_code == 0, (line, result.output)
                printed[line] = result.output
    assert not unused
    return printed
