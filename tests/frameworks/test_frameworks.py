"""Each framework with shardkeep, beside its stock form under DDP, on two pods. See `cases.py`."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch
import warm
from torch.testing import assert_close

sys.path.append(str(Path(__file__).parents[1] / "training"))

from jobs import Job

IMPORTS = [
    "diffusers.models.unets.unet_2d",
    "diffusers.training_utils",
    "lightning",
    "sentence_transformers",
    "trl.trainer.dpo_trainer",
    "trl.trainer.grpo_trainer",
    "trl.trainer.sft_trainer",
]
for package in sorted({name.partition(".")[0] for name in IMPORTS}):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed", allow_module_level=True)

# Each case, with the moments at which a rank is killed.
KILLS = {
    "trainer.sft": "begin-3",
    "trainer.sft_lora": "log-4",
    "trainer.dpo": "log-2 begin-3",
    "trainer.dpo_lora": "begin-3",
    "trainer.grpo": "begin-1 log-4",
    "trainer.grpo_lora": "begin-3",
    "trainer.seq2seq": "log-4",
    "trainer.sentences": "begin-4",
    "accelerate.epochs": "batch-0-0 batch-0-3 saved-1 batch-2-4",
    "accelerate.diffusion": "step-1 step-8",
    "accelerate.two_phases": "batch-12-1-1",
    "accelerate.own_files": "batch-2-2",
    "lightning.fit": "batch-0-3 validation-4 batch-2-1 end",
    "lightning.manual": "between-9 end",
    "lightning.reloading": "batch-3-2",
    "lightning.fabric": "batch-2-3",
}
RESIZES = {"trainer.plain": "begin-2", "accelerate.plain": "batch-1-4", "lightning.plain": "batch-1-2"}
COMPARED = [*KILLS, *RESIZES, "accelerate.large_state"]
NARROW = {
    "bf16": ["trainer.dpo", "accelerate.epochs", "lightning.fit", "lightning.fabric"],
    # The first two bring the job's loss scale down, so that the others skip no step.
    "fp16": [
        "trainer.overflowing",
        "accelerate.overflowing",
        "trainer.plain",
        "lightning.plain",
        "lightning.fabric",
    ],
}
RESTARTS = "recovery={maxRestarts: 3, standby: false}"
QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}


class Results:
    def __init__(self, folder):
        self.folder = folder

    def run(self, cases, *settings, pods=2, kills=""):
        command = [sys.executable, Path(__file__).with_name("cases.py"), self.folder, *cases]
        return Job("frameworks", pods, settings).run(command, cwd=self.folder, KILLS=kills, **QUIET)

    def complete(self, *arguments, **options):
        result = self.run(*arguments, **options)
        assert result.returncode == 0, result.stdout[-8000:]
        assert "shardkeep: warning" not in result.stdout, result.stdout[-8000:]

    def __call__(self, form, case):
        return torch.load(self.folder / form / case / "result.pt")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        cache = {"HF_DATASETS_CACHE": str(tmp_path_factory.mktemp("datasets"))}
        for name, value in (QUIET | cache).items():
            patch.setenv(name, value)
        with warm.servers(1, IMPORTS):
            results = Results(tmp_path_factory.mktemp("frameworks"))
            cases = [f"{form}:{case}" for form in ("stock", "calm") for case in COMPARED]
            results.complete(
                ["stock:trainer.models", *cases, "calm:trainer.refusals", "calm:accelerate.refusals"]
            )
            yield results


@pytest.mark.parametrize("case", COMPARED)
def test_it_matches_its_stock_form(results, case):
    assert_close(results("calm", case), results("stock", case), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("case", KILLS)
def test_kills_change_no_bit(results, case):
    results.complete([f"killed:{case}"], RESTARTS, kills=KILLS[case])
    assert len(list((results.folder / "killed" / case).glob("killed-*"))) == len(KILLS[case].split())
    assert_close(results("killed", case), results("calm", case), rtol=0, atol=0)


@pytest.mark.parametrize("case", RESIZES)
def test_a_resize_within_an_epoch_goes_on_with_the_same_samples(results, case):
    store = f"checkpoint.uri={results.folder / 'store' / case}"
    assert results.run([f"resized:{case}"], store, kills=RESIZES[case]).returncode != 0
    resized = results.run([f"resized:{case}"], store, pods=1)
    assert resized.returncode == 0, resized.stdout[-8000:]
    assert "resum" in resized.stdout, resized.stdout[-8000:]
    assert_close(results("resized", case)["weights"], results("stock", case)["weights"], rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("case", "advice"), [("with_next", "resumable(loader)"), ("with_cycle", "the cycle around")]
)
def test_a_loop_that_cannot_resume_stops_by_name(results, case, advice):
    result = results.run([f"killed:accelerate.{case}"], RESTARTS, kills="step-2")
    assert "CannotResume" in result.stdout, result.stdout[-8000:]
    assert advice in result.stdout


@pytest.mark.parametrize("precision", NARROW)
def test_mixed_precision_learns_what_fp32_does(results, precision):
    results.complete([f"{precision}:{case}" for case in NARROW[precision]], f"precision={precision}")
    for case in NARROW[precision]:
        ours = results(precision, case)
        if case.endswith("overflowing"):
            assert 0 < ours["skipped"] == 10 - ours["scheduled"] < 10, case
        else:
            assert_close(ours["weights"], results("stock", case)["weights"], rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("name", "written"),
    [("sft", "adapter_model.safetensors"), ("accelerate", "model.safetensors"), ("lightning", "*.ckpt")],
)
def test_an_example_runs(results, name, written, tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / name / "train.py"]
    if name == "sft":
        (tmp_path / "data.jsonl").write_text('{"prompt": "w1 w2", "completion": " w3 "}\n' * 8)
        command += ["--model", results.folder / "models/llama", "--data", "data.jsonl", "--steps", "2"]
    result = Job("example", 2).run(command, cwd=tmp_path, **QUIET)
    assert result.returncode == 0, result.stdout[-8000:]
    assert list((tmp_path / "out").rglob(written))
