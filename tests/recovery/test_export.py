"""`shardkeep export` writes what `save_pretrained` would."""

import json

import peft
import torch
import transformers
from recovery_harness import run, shardkeep
from safetensors.torch import load_file

MODELS = """
import copy, os, huggingface_hub, peft, torch, transformers, shardkeep
out = os.environ["OUT"]
torch.manual_seed(0)
sizes = dict(vocab_size=64, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
sizes |= dict(num_key_value_heads=1)
experts = dict(num_local_experts=2, experts_implementation="eager" if torch.__version__ < (2, 11) else None)
config = transformers.MixtralConfig(**sizes, **experts, tie_word_embeddings=True)
base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
if shardkeep.rank() == 0:
    base.save_pretrained(out + "/base")
plain = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 2), torch.nn.BatchNorm2d(5))
plain.to(memory_format=torch.channels_last)
plain.codes = torch.nn.Parameter(torch.arange(3), requires_grad=False)
adapted = peft.get_peft_model(base, peft.LoraConfig())
adapted.add_adapter("second", peft.LoraConfig(r=2))
roberta = transformers.XLMRobertaForMaskedLM(transformers.XLMRobertaConfig(**sizes))

class Shared(torch.nn.Linear, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self, width: int):
        super().__init__(width, width)

class Own(torch.nn.Linear):
    def save_pretrained(self, folder):
        raise SystemExit("only save() may call it")

models = [transformers.MixtralForCausalLM(config), adapted, plain, roberta, Shared(2), Own(2, 2)]
optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in models]
for model, optimizer in zip(models, optimizers):
    shardkeep.shard(torch.compile(model) if model is roberta else model, optimizer)
tokens = torch.arange(8)[None]
for _ in shardkeep.resumable(range(2)):
    sum(model(tokens, labels=tokens).loss for model in (*models[:2], roberta)).backward()
    plain(torch.randn(2, 3, 4, 4)).pow(3).mean().backward()
    for optimizer in optimizers:
        optimizer.step()
torch.save([model.state_dict() for model in models], f"{out}/{shardkeep.rank()}.pt")
for number in (0, 1, 3, 4) if shardkeep.rank() == 0 else ():
    copy.deepcopy(models[number]).save_pretrained(f"{out}/plain-{number}")
"""


def files(folder, suffix, read):
    return {str(path.relative_to(folder)): read(path) for path in folder.rglob(f"*.{suffix}")}


def settings(path):
    return json.loads(path.read_text())


def test_each_kind_of_model_gets_its_librarys_files_with_the_master_weights(tmp_path):
    uri = tmp_path / "checkpoints"
    wanted = run(tmp_path, f"checkpoint.uri={uri}", script=["-c", MODELS]).results[0]
    (tmp_path / "0").mkdir()
    for stale in ("model.safetensors.index.json", "model-00001-of-00002.safetensors"):
        (tmp_path / "0" / stale).write_text("{}")
    shardkeep("export", "~/checkpoints", "~/0", HOME=str(tmp_path))
    for number in "1234":
        shardkeep("export", uri, tmp_path / number, f"--model={number}")
    assert "Own has a save_pretrained()" in shardkeep("export", uri, tmp_path / "5", "--model=5", code=1)
    assert "has 6 models" in shardkeep("export", uri, tmp_path / "6", "--model=6", code=1)
    assert "is a URL" in shardkeep("export", uri, "s3://bucket/model", code=2)

    for number in "0134":
        folders = (tmp_path / number, tmp_path / f"plain-{number}")
        ours, theirs = (files(folder, "safetensors", load_file) for folder in folders)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        ours, theirs = (files(folder, "json", settings) for folder in folders)
        assert ours == theirs

    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "1")
    adapted.load_adapter(tmp_path / "1/second", "second")
    found = [
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "0").state_dict(),
        adapted.state_dict(),
        load_file(tmp_path / "2/model.safetensors"),
        load_file(tmp_path / "5/state_dict.safetensors"),
    ]
    torch.testing.assert_close(found, [*wanted[:3], wanted[5]], rtol=0, atol=0)
