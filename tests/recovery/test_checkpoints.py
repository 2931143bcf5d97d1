"""Checkpoints hold everything, load in any shape, and are never trusted or destroyed blindly."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from recovery_harness import run, shardkeep, steps_in
from safetensors.torch import load_file

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture
def folder(tmp_path, undisturbed):
    """The checkpoints of another job, which has finished."""
    return Path(shutil.copytree(undisturbed.folder / "checkpoints", tmp_path / "checkpoints"))


def checkpoint(folder, step):
    [found] = folder.glob(f"step-{step:08}-*")
    return found


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)


def test_they_are_pruned_and_are_plain_safetensors(folder):
    assert steps_in(folder) == [9, 12, 15]
    assert all(load_file(path) for path in folder.glob("*/*.safetensors"))
    (folder / "step-00000003-emptied-1").mkdir()
    assert "emptied" not in shardkeep("inspect", folder)
    report = shardkeep("inspect", checkpoint(folder, 12))
    assert "is sound\n  step 12, written by 2 ranks" in report
    assert "History('seen', 96, 3" in report


def test_damaged_ones_are_named_and_passed_over_and_another_jobs_are_not_pruned(
    tmp_path, folder, undisturbed
):
    flip_a_bit(checkpoint(folder, 15) / "state-00001.safetensors")
    (checkpoint(folder, 12) / "manifest.json").unlink()
    (folder / "step-00000018-emptied-1").mkdir()
    theirs = set(folder.iterdir())
    result = run(tmp_path, f"checkpoint={{uri: {folder}, everySteps: 2, keep: 1}}").equals(undisturbed)
    assert "emptied" not in result.output
    result.says("state-00001.safetensors does not match its checksum", "never finished", "resuming at step 9")
    assert len(set(folder.iterdir()) - theirs) == 1
    assert theirs < set(folder.iterdir())


@pytest.mark.parametrize("file", ["manifest.json", "loop-00000.safetensors", "state-00001.safetensors"])
@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_with_none_sound_the_job_fails_and_does_not_start_over(tmp_path, folder, file, harm):
    for path in folder.glob(f"*/{file}"):
        harm(path)
    assert shardkeep("inspect", folder, code=1).count(f"is damaged: {file}") == 3
    run(tmp_path, f"checkpoint.uri={folder}", code=1).says(
        "CheckpointFailed", "no earlier checkpoint is sound"
    )


def test_one_of_a_later_format_is_refused(tmp_path, folder):
    manifest = checkpoint(folder, 15) / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format":1', '"format":2'))
    run(tmp_path, f"checkpoint.uri={folder}", code=1).says("has format 2", "upgrade shardkeep")


def test_one_of_another_model_is_refused_by_its_first_differing_tensor(tmp_path, folder):
    result = run(tmp_path, "replicas=1", f"checkpoint.uri={folder}", code=1, WIDTH="47")
    result.says("ModelMismatch", "0.weight has the shape [48, 8] there, and [47, 8] here")
    assert steps_in(folder) == [9, 12, 15]


def test_they_load_at_any_world_size_chunk_size_layout_precision_and_offload(tmp_path, folder, undisturbed):
    shape = ["replicas=3", "chunks={size: 1Ki, layout: owner}", "precision=bf16", "offload.device=nvme"]
    found, wanted = run(tmp_path, *shape, f"checkpoint.uri={folder}").results[0], undisturbed.results[0]
    # A frozen weight has no master, so it is rounded.
    wanted["model"]["3.bias"] = wanted["model"]["3.bias"].bfloat16()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_sigterm_writes_one_and_after_a_resize_each_rank_skips_its_share(tmp_path):
    uri = f"checkpoint.uri={tmp_path}"
    run(tmp_path, uri, faults=[[2, "backward", 0, "stop the job"]], code=143, EPOCHS="1")
    assert steps_in(tmp_path) == [2]
    # Two ranks have had 8 of the 24 batches, and one rank takes a step for two.
    [result] = run(tmp_path, "replicas=1", uri, EPOCHS="1").results
    assert result["steps"] == list(range(9))
    assert int((result["history"].abs().sum(1) > 0).sum()) == (8 + 14) * 4


def test_format_1_still_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "checkpoints")
    wanted = json.loads((FIXTURES / "format-1.json").read_text())
    [result] = run(tmp_path, "replicas=1", f"checkpoint.uri={folder}", EPOCHS="1", WIDTH="4").results
    assert (result["step"], result["draws"], result["lr"]) == (wanted["step"], wanted["draws"], wanted["lr"])
    assert result["model"]["0.weight"].tolist() == wanted["0.weight"]
    assert result["model"]["1.running_var"].tolist() == wanted["1.running_var"]
    assert result["optimizer"][0]["exp_avg_sq"].tolist() == wanted["exp_avg_sq"]
    assert result["history"][:, 0].tolist() == wanted["history"]


def test_one_without_a_checksum_for_each_mib_is_verified_before_it_is_loaded(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "checkpoints")
    flip_a_bit(checkpoint(folder, 6) / "state-00001.safetensors")
    result = run(tmp_path, f"checkpoint.uri={folder}", code=1, EPOCHS="1", WIDTH="4")
    assert "resuming" not in result.says("does not match its checksum").output


def test_integer_weights_that_an_earlier_release_left_out_come_from_the_script(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1-mid-epoch", tmp_path / "checkpoints")
    faults = [[10, "step", 0, "kill"]]
    result = run(tmp_path, f"checkpoint.uri={folder}", faults=faults, WIDTH="4", CODES="").says("at step 8")
    assert [each["model"]["codes"].tolist() for each in result.results] == [list(range(100))] * 2


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return run(tmp_path_factory.mktemp("narrow"), WIDTH="4")


@pytest.mark.parametrize("name", ["format-1-mid-epoch", "format-1-mid-step", "loop-state-2", "mib-checksums"])
def test_one_from_the_middle_of_an_epoch_resumes_to_the_same_result(tmp_path, narrow, name):
    """The first two have version 1 of the loop state. The second and third were taken within an iteration."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / "checkpoints")
    result = run(tmp_path, f"checkpoint.uri={folder}", WIDTH="4").says("resuming at step 8")
    # Another processor may have made them. The bias before BatchNorm has only rounding noise for a gradient.
    found, wanted = result.results, narrow.results
    for model in (each["model"] for each in (*found, *wanted)):
        del model["0.bias"], model["1.running_mean"]
    # From the same seed, an older PyTorch drops other values than the one that made them did.
    if torch.__version__ < (2, 16):
        for each in (*found, *wanted):
            del each["model"], each["optimizer"], each["history"]
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


def test_one_that_says_which_loops_have_trained_skips_those_and_evaluates_again(tmp_path):
    folder = shutil.copytree(FIXTURES / "prepared-loaders", tmp_path / "checkpoints")
    result = run(
        tmp_path, "replicas=1", f"checkpoint.uri={folder}", script=[FIXTURES.with_name("prepared.py")]
    )
    result.says("resuming at step 7", "evaluated epoch 0 on 2 batches", "scores [18, 198, 1998, 19998]")
