"""Trains a GCN in mini-batches. Neighbours outside a batch take their last embedding from a History."""

import argparse
import itertools
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
from graph import Batch, Partitioned, download_cora, read_folder
from torch import Tensor, nn

import shardkeep

LAYERS, HIDDEN, DROPOUT = 2, 16, 0.5
PARTS, PARTS_PER_BATCH = 40, 10
TRAIN, VAL, TEST = range(3)

Scores = dict[int, tuple[float, float]]
"""For each seed, the best validation accuracy and the test accuracy then."""


class GCN(nn.Module):
    def __init__(self, graph: Partitioned, name: str, layers: int = LAYERS) -> None:
        super().__init__()
        nodes, features = graph.features.shape
        widths = [features, *[HIDDEN] * (layers - 1), int(graph.labels.max()) + 1]
        shapes = itertools.pairwise(widths)
        self.weights = nn.ParameterList(nn.init.xavier_uniform_(torch.empty(shape)) for shape in shapes)
        self.biases = nn.ParameterList(torch.zeros(width) for width in widths[1:])
        self.tables = [shardkeep.History(f"{name}/{i}", nodes, width) for i, width in enumerate(widths[1:])]

    def forward(self, features: Tensor, batch: Batch) -> Tensor:
        # These rows arrive while the first layer computes.
        halos = [table.pull_async(batch.halo) for table in self.tables[:-1]]
        x = features[torch.cat([batch.nodes, batch.halo])]
        for layer, halo in enumerate(halos):
            x = self.convolve(layer, x, batch).relu()
            self.tables[layer].push(x, batch.runs)
            x = torch.cat([x, halo.wait()])
        return self.convolve(len(halos), x, batch)

    def convolve(self, layer: int, x: Tensor, batch: Batch) -> Tensor:
        x = F.dropout(x, DROPOUT, self.training) @ self.weights[layer]
        output: Tensor = batch.adjacency @ x + self.biases[layer]
        return output


def own_share(parts: Tensor) -> Tensor:
    return parts[shardkeep.data_rank() :: shardkeep.data_world_size()]


@torch.no_grad()
def predict(model: GCN, graph: Partitioned) -> Tensor:
    """Each sweep over all parts makes one more layer exact, so this is the output on the whole graph."""
    model.eval()
    batches = [graph.batch(parts) for parts in own_share(torch.arange(PARTS)).split(PARTS_PER_BATCH)]
    for table in model.tables:
        for batch in batches:
            model.tables[-1].push(model(graph.features, batch), batch.runs)
        table.flush()
    return model.tables[-1].pull(torch.arange(len(graph.labels)))


def train(graph: Partitioned, seed: int, epochs: int, scores: Scores) -> None:
    torch.manual_seed(seed * shardkeep.data_world_size() + shardkeep.data_rank())
    model = GCN(graph, f"seed-{seed}")
    first, rest = [model.weights[0], model.biases[0]], [*model.weights[1:], *model.biases[1:]]
    optimizer = torch.optim.Adam(first, lr=0.01, weight_decay=5e-4)
    optimizer.add_param_group({"params": rest, "weight_decay": 0})
    shardkeep.shard(model, optimizer)

    shuffler = torch.Generator().manual_seed(seed)
    for _ in shardkeep.resumable(range(epochs)):
        model.train()
        order = torch.randperm(PARTS, generator=shuffler).split(PARTS_PER_BATCH)
        for parts in shardkeep.resumable(order):
            batch = graph.batch(own_share(parts))
            is_labelled = graph.split[batch.nodes] == TRAIN
            logits, labels = model(graph.features, batch)[is_labelled], graph.labels[batch.nodes][is_labelled]
            # Gradients are averaged over ranks, so this is the mean over the labelled nodes of all of them.
            labelled = torch.isin(graph.part_of[graph.split == TRAIN], parts).sum().clamp(min=1)
            loss = F.cross_entropy(logits, labels, reduction="sum") * shardkeep.data_world_size() / labelled
            shardkeep.backward(loss)
            shardkeep.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            shardkeep.log(loss=loss)
        is_right = (predict(model, graph).argmax(1) == graph.labels).float()
        val, test = (is_right[graph.split == split].mean().item() for split in (VAL, TEST))
        if seed not in scores or val > scores[seed][0]:
            scores[seed] = val, test
        shardkeep.log(val=val, test=scores[seed][1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="DIR", type=Path, help="see graph.py; default: download Cora")
    parser.add_argument("--epochs", metavar="N", type=int, default=200)
    parser.add_argument("--seeds", metavar="N", type=int, default=1, help="how many models to train")
    args = parser.parse_args()
    if min(args.epochs, args.seeds) < 1:
        parser.error("--epochs and --seeds must be at least 1")
    if shardkeep.device().type != "cpu":
        parser.error("this example keeps its graph on the CPU: set device: cpu")
    try:
        graph = Partitioned(read_folder(args.data) if args.data else download_cora(), PARTS)
    except (OSError, ValueError, ImportError) as error:
        parser.error(f"cannot load the graph: {error}")

    scores: Scores = {}
    for seed in range(args.seeds):
        train(graph, seed, args.epochs, scores)
    if shardkeep.rank() == 0:
        for seed, (_, test) in scores.items():
            print(f"seed {seed}: test accuracy {test:.1%}")
        print(f"mean test accuracy {statistics.mean(test for _, test in scores.values()):.2%}")


if __name__ == "__main__":
    main()
