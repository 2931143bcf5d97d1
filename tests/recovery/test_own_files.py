"""A restart that runs earlier code again leaves none of the script's files with newer weights in it."""

import os
from pathlib import Path

import pytest
import torch
from recovery_harness import run

from shardkeep._resume.disk import Disk

# The weight counts the steps. The first restart dies before it has caught up.
SCRIPT = """
import os, shutil, subprocess, sys, tempfile, numpy, torch, shardkeep
from pathlib import Path
out, restarts = Path(os.environ["OUT"], "files"), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if restarts == 1 and "empty disk" in sys.argv:
    shutil.rmtree(out)
out.mkdir(exist_ok=True)
os.chdir(out)
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
shardkeep.shard(model, optimizer := torch.optim.SGD(model.parameters(), lr=1))
def weight():
    return int(model(torch.ones(1)))
Path("settings").write_text("early")
log = open("log", "w", buffering=1)
print("header", file=log)
Path("table").write_text("header\\n")
torch.save(weight(), "first.pt")
for epoch in shardkeep.resumable(range(3)) if "resumable" in sys.argv else range(3):
    if "resumable" in sys.argv:
        Path("input").write_text(str(epoch))
        assert Path("input").read_text() == str(epoch)
        with open(f"before-{epoch}", "w") as file:
            print(weight(), file=file)
    for index in shardkeep.resumable(range(2)):
        assert "resumable" not in sys.argv or Path("input").read_text() == str(epoch)
        if (epoch, index, restarts) == (2, 1, 0):
            Path("input").write_text("as after a later epoch")
            os._exit(1)
        (-model(torch.ones(1))).backward()
        optimizer.step()
        optimizer.zero_grad()
    with open(f"late-{epoch}", "w") as file:
        print(weight(), file=file)
    print(weight(), file=log)
    with open("table", "a") as file:
        print(weight(), file=file)
    Path(f"empty-{epoch}").write_text("")
    torch.save(weight(), f"epoch-{epoch}.pt")
    numpy.savetxt(f"numpy-{epoch}", [weight()], "%d")
    Path("partial").write_text(str(weight()))
    Path("partial").replace(f"moved-{epoch}")
    Path(f"latest-{epoch}").write_text(str(weight()))
    Path(f"latest-{epoch - 1}").unlink(missing_ok=True)
    if epoch == 0:
        shutil.copy("epoch-0.pt", "best.pt")
        Path("staging").mkdir()
        Path("staging/inner").write_text(str(weight()))
        os.rename("staging", "folder")
    with tempfile.NamedTemporaryFile() as scored:
        Path(scored.name).write_text("read back")
        assert subprocess.check_output(["cat", scored.name]) == b"read back"
    if (epoch, restarts) == (1, 1):
        os._exit(1)
"""


def files(folder, *arguments):
    result = run(folder, "replicas=1", script=["-c", SCRIPT, *arguments]).says("restart 1, from step 5")
    paths = [path for path in (folder / "files").rglob("*") if path.is_file()]
    contents = [str(torch.load(path)) if path.suffix else path.read_text() for path in paths]
    names = [str(path.relative_to(folder / "files")) for path in paths]
    return result, {name: " ".join(text.split()) for name, text in zip(names, contents, strict=True)}


def of_epochs(*epochs):
    names = ("late-{}", "epoch-{}.pt", "numpy-{}", "moved-{}")
    found = {name.format(epoch): str(2 * epoch + 2) for name in names for epoch in epochs}
    return found | {f"empty-{epoch}": "" for epoch in epochs} | {"settings": "early", "latest-2": "6"}


EARLY = {"first.pt": "0", "best.pt": "2", "folder/inner": "2", "log": "header 2 4 6"}
EARLY["table"] = EARLY["log"]


def test_files_from_before_the_restart_stay_as_they_are(tmp_path):
    _, found = files(tmp_path)
    del found["input"]
    assert found == of_epochs(0, 1, 2) | EARLY


def test_files_that_were_lost_are_not_made_up(tmp_path):
    result, found = files(tmp_path, "empty disk")
    assert found == of_epochs(2) | {"log": "6", "table": "header 6"}
    result.says("restart 2", f"the restart cannot write {tmp_path}/files/best.pt and ")


@pytest.mark.parametrize("disk", ["same disk", "empty disk"])
def test_an_epochs_input_is_written_again(tmp_path, disk):
    _, found = files(tmp_path, "resumable", disk)
    earlier = of_epochs(0, 1) | EARLY | {f"before-{epoch}": str(2 * epoch) for epoch in range(3)}
    later = {"log": "6", "table": "header 6"}
    assert found == of_epochs(2) | {"input": "2"} | (earlier if disk == "same disk" else later)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("mode", "text"), [("a", "newer"), ("w", "newer"), ("w", "")])
def test_ranks_that_write_the_same_file_put_back_the_oldest(tmp_path, order, mode, text):
    path, ranks = tmp_path / "baseline", [Disk(), Disk()]
    path.write_text("first")
    os.utime(path, (1e9, 1e9))
    for rank in ranks:
        rank.before_write(str(path), appends=mode == "a")
        with open(path, mode) as file:
            file.write(text if rank is ranks[0] else "newer")
    for rank in ranks[::order]:
        rank.undo()
    for rank in ranks:
        rank.end()
    assert path.read_text() == "first"


def test_a_header_that_is_read_back_does_not_replace_its_table(tmp_path):
    path, disk = tmp_path / "table", Disk()
    path.write_text("header\nrow\n")
    disk.drafts[str(path)] = draft = disk.scratch()
    Path(draft).write_text("header\n")
    disk.before_read(str(path))
    disk.end()
    assert path.read_text() == "header\nrow\n"
