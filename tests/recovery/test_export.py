"""`shardkeep export` writes what the libraries load."""

import peft
import torch
import transformers
from recovery_harness import run, shardkeep
from safetensors.torch import load_file

MODELS = """
import os, peft, torch, transformers, shardkeep
sizes = dict(vocab_size=64, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
sizes |= dict(num_key_value_heads=1)
experts = dict(num_local_experts=2, experts_implementation="eager" if torch.__version__ < (2, 11) else None)
config = transformers.MixtralConfig(**sizes, **experts, tie_word_embeddings=True)
base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
if shardkeep.rank() == 0:
    base.save_pretrained(os.environ["OUT"] + "/base")
plain = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 2), torch.nn.BatchNorm2d(5))
plain.to(memory_format=torch.channels_last)
models = [transformers.MixtralForCausalLM(config), peft.get_peft_model(base, peft.LoraConfig()), plain]
optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in models]
for model, optimizer in zip(models, optimizers):
    shardkeep.shard(model, optimizer)
tokens = torch.arange(8)[None]
for _ in shardkeep.resumable(range(2)):
    sum(model(tokens, labels=tokens).loss for model in models[:2]).backward()
    plain(torch.randn(2, 3, 4, 4)).pow(3).mean().backward()
    for optimizer in optimizers:
        optimizer.step()
torch.save([model.state_dict() for model in models], f"{os.environ['OUT']}/{shardkeep.rank()}.pt")
"""


def test_a_pretrained_model_an_adapter_and_a_plain_module_load_with_their_master_weights(tmp_path):
    uri = tmp_path / "checkpoints"
    wanted = run(tmp_path, f"checkpoint.uri={uri}", script=["-c", MODELS]).results[0]
    shardkeep("export", uri, tmp_path / "0")
    for number in "12":
        shardkeep("export", uri, tmp_path / number, f"--model={number}")
    assert "has 3 models" in shardkeep("export", uri, tmp_path / "3", "--model=3", code=1)

    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    found = [
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "0").state_dict(),
        peft.PeftModel.from_pretrained(base, tmp_path / "1").state_dict(),
        load_file(tmp_path / "2/model.safetensors"),
    ]
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
