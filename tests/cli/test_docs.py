"""The manual's commands, code and links. crds/tests/docs.rs checks its manifests."""

import ast
import re
import shlex
import subprocess
import sys
from importlib.metadata import metadata

import pytest
from cli_harness import ROOT, SHARDKEEP, TIMEOUT_S

import shardkeep

PAGES = {path: path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def blocks(language, pages=PAGES):
    return [block for text in pages.values() for block in re.findall(f"```{language}\n(.*?)```", text, re.S)]


def commands():
    # The tutorial's have tests of their own.
    pages = {path: text for path, text in PAGES.items() if path.name != "tutorial.md"}
    lines = "".join(blocks("sh", pages)).replace("\\\n", "").replace(" && ", "\n").splitlines()
    lines += sorted({line for text in PAGES.values() for line in re.findall("`(make [^`&]+)", text)})
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@pytest.mark.parametrize("command", commands(), ids=lambda words: " ".join(words[:2]))
def test_a_command_is_accepted(command, tmp_path):
    """Those that need a model, a cluster or a registry are only parsed."""
    match command:
        case ["shardkeep" | ".venv/bin/shardkeep", "run", *arguments]:
            (tmp_path / "job.yaml").write_text(blocks("yaml")[0])
            (tmp_path / "examples").symlink_to(ROOT / "examples")
            flags = arguments[: [*arguments, "--"].index("--")]
            argv, folder = [SHARDKEEP, "run", *flags, "--", "true"], tmp_path
        case ["shardkeep", *arguments]:
            argv, folder = [SHARDKEEP, *arguments[: [*arguments, "--"].index("--")], "--help"], ROOT
        case ["make", *arguments]:
            argv, folder = ["make", "--dry-run", "MAKE=true", *arguments], ROOT
        case ["helm", "install", *arguments]:
            argv, folder = ["scripts/tool", "helm", "template", *arguments], ROOT
        case ["kubectl", *arguments]:
            argv, folder = ["scripts/tool", "kubectl", *arguments, "--help"], ROOT
        case ["python", "dist/check.py", *arguments]:
            argv, folder = [sys.executable, "tests/gpu/check.py", *arguments, "--help"], ROOT
        case ["pip", "install", package]:
            assert re.fullmatch(r"\.\[(\w+)]", package)[1] in metadata("shardkeep").get_all("Provides-Extra")
            return
        case ["docker", "build", *_, context]:
            assert (ROOT / context / "Dockerfile").exists()
            return
        case ["docker", "push", image]:
            assert ["docker", "build", "-t", image, "."] in commands()
            return
        case _:
            pytest.fail(f"say here how to check {command}")
    result = subprocess.run(argv, cwd=folder, capture_output=True, text=True, timeout=5 * TIMEOUT_S)
    if "to have it fetched" in result.stderr:
        pytest.skip(result.stderr)
    # `true` stands in for the script, and so a job that has got to its end may miss the call of shard().
    assert result.returncode == 0 or "the job failed: NeverSharded" in result.stderr, result.stderr


def test_python_parses_and_calls_what_exists():
    for block in blocks("python"):
        ast.parse(block)
    called = {name for text in PAGES.values() for name in re.findall(r"\bshardkeep\.(\w+)\(", text)}
    assert {"shard", "resumable"} <= called <= set(shardkeep.__all__)


def test_the_reference_has_every_name():
    assert [name for name in shardkeep.__all__ if f"`{name}" not in PAGES[ROOT / "docs/python.md"]] == []


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", PAGES[page], re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"
