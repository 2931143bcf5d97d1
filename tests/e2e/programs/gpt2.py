"""Fine-tunes GPT-2 as one of two ranks or, with --plain, as one PyTorch process that does all the work."""

import json
import pydoc_data.topics
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS, RANKS, TOKENS = 20, 2, 32

folder, plain = sys.argv[1], "--plain" in sys.argv
text = pydoc_data.topics.topics["specialnames"][:20_000]
tokens = AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids
batches = torch.tensor(tokens[: STEPS * RANKS * TOKENS]).view(STEPS, RANKS, TOKENS)
# In eval mode, because dropout draws other numbers in two processes than in one.
model = AutoModelForCausalLM.from_pretrained(folder).eval()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=plain)
result = {"losses": [], "parameters": sum(p.numel() for p in model.parameters())}

if plain:
    clip = torch.nn.utils.clip_grad_norm_
else:
    import shardkeep

    shardkeep.shard(model, optimizer)
    clip = shardkeep.clip_grad_norm_
    batches = shardkeep.resumable(batches[:, shardkeep.rank(), None])

for batch in batches:
    loss = model(batch, labels=batch).loss
    loss.backward()
    clip(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    result["losses"].append(loss.item())
    if not plain:
        shardkeep.log(loss=loss)

if not plain:
    result["stateBytes"] = shardkeep.stats()["state_bytes"]
print("result", json.dumps(result))
