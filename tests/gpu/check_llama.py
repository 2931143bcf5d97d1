"""A Llama in plain PyTorch, because the machine may have nothing else."""

import torch
from torch import nn
from torch.nn import functional as F

# Llama-3.2-1B's sizes.
BILLION = {"width": 2048, "layers": 16, "heads": 32, "kv_heads": 8, "hidden": 8192, "vocabulary": 128256}
TINY = {"width": 64, "layers": 4, "heads": 4, "kv_heads": 2, "hidden": 256, "vocabulary": 100}


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nn.Module):
    def __init__(self, width, heads, kv_heads, hidden):
        super().__init__()
        self.head_width = width // heads
        sizes = (width, kv_heads * self.head_width, kv_heads * self.head_width, width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, size, bias=False) for size in sizes)
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        # As in transformers, the norms are registered last and used first.
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)

    def forward(self, x, cos, sin):
        normed = self.attention_norm(x)
        query, key, value = (
            linear(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for linear in (self.query, self.key, self.value)
        )
        query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, width, layers, heads, kv_heads, hidden, vocabulary):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.blocks = nn.ModuleList(Block(width, heads, kv_heads, hidden) for _ in range(layers))
        self.norm = nn.RMSNorm(width, 1e-5)

    def forward(self, tokens):
        """The loss of predicting each next token."""
        x, half = self.embedding(tokens[:, :-1]), self.blocks[0].head_width // 2
        rates = 500000.0 ** -(torch.arange(half, device=x.device) / half)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * rates
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block in self.blocks:
            x = block(x, cos, sin)
        logits = F.linear(self.norm(x), self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
