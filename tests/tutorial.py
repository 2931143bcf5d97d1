"""The files and commands of docs/tutorial.md, for the tests that follow it here and on a cluster."""

import re
import shlex
from pathlib import Path

TEXT = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
FILES = dict(re.findall(r"Save\s+(?:it|this)\s+as\s+`(.*?)`:\n\n```\w+\n(.*?)```", TEXT, re.S))
LOCAL, ON_A_CLUSTER = (
    [shlex.split(line) for block in re.findall("```sh\n(.*?)```", part, re.S) for line in block.splitlines()]
    for part in TEXT.split("## 4. Submit it")
)


def save_files(folder):
    for name, text in FILES.items():
        (folder / name).write_text(text)


def errors(output):
    return [float(error) for error in re.findall(r"test error (\S+)", output)]
