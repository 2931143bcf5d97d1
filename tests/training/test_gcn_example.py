"""The GCN example, on a graph that is made here."""

import importlib
import os
import sys
from pathlib import Path

import pytest
import torch
from jobs import ON_DISK, TWO, Job, on
from torch.testing import assert_close

import shardkeep

sys.path.append(str(Path(__file__).parents[2] / "examples/gcn"))
graphs, example = importlib.import_module("graph"), importlib.import_module("train")


def generated(nodes=600, classes=4):
    """Most edges join nodes of one class. A node's own features tell its class five times in eight."""
    torch.manual_seed(0)
    labels, sources = torch.arange(nodes) % classes, torch.randint(nodes, (4 * nodes,))
    targets = (
        sources + classes * torch.randint(nodes, sources.shape) + (torch.rand(sources.shape) < 0.1)
    ) % nodes
    hints = torch.where(torch.rand(nodes) < 0.5, labels, torch.randint(classes, (nodes,)))
    split = torch.randperm(nodes) % 3
    return graphs.Graph(torch.eye(classes)[hints], torch.stack([sources, targets]), labels, split)


@on(TWO)
def test_it_learns_from_the_edges(job):
    example.train(graphs.Partitioned(generated(), example.PARTS), 0, 20, scores := {})
    assert scores[0][1] > 0.8


def train_two_seeds():
    """The job dies in the second. The first one's model is gone by then, so nothing may evaluate it again."""

    def log(**_):
        if (shardkeep.step(), os.environ["TORCHELASTIC_RESTART_COUNT"]) == (14, "0"):
            os._exit(1)

    shardkeep.log, graph, scores = log, graphs.Partitioned(generated(), example.PARTS), {}
    for seed in range(2):
        example.train(graph, seed, 2, scores)
    print("seeds", *scores)


def test_a_restart_in_a_later_seed_keeps_the_earlier_scores():
    result = Job("restarting", 1, ("recovery.maxRestarts=1",)).run([sys.executable, __file__])
    assert "restart 1" in result.stdout, result.stdout
    assert "seeds 0 1" in result.stdout, result.stdout


@on(TWO, ON_DISK)
def test_one_sweep_per_layer_gives_the_full_graph_output(job):
    graph = graphs.Partitioned(generated(), example.PARTS)
    model = example.GCN(graph, "sweep", layers=3)
    adjacency = torch.zeros(600, 600).index_put(tuple(graph.edges), torch.ones(()))
    adjacency /= (adjacency.sum(0) * adjacency.sum(1, keepdim=True)).sqrt()
    expected = graph.features
    for weight, bias in zip(model.weights, model.biases, strict=True):
        expected = (adjacency @ expected.relu() @ weight + bias).detach()
    shardkeep.shard(model)
    assert_close(example.predict(model, graph), expected)


FILES = {
    "labels": "0\t1\n1\t0\n2\t0\n",
    "features": "0\t0 2\n1\t1\n2\t\n",
    "edges": "0\t1\n\n1\t2\n",
    "split": "0\ttest\n1\ttrain\n2\tval\n",
}


def read(folder, **changes):
    for name, text in (FILES | changes).items():
        (folder / f"{name}.tsv").write_text(text, "utf-8-sig", newline="\r\n")
    return graphs.read_folder(folder)


def test_a_folder_is_read(tmp_path):
    assert {name: value.tolist() for name, value in vars(read(tmp_path)).items()} == {
        "features": [[1, 0, 1], [0, 1, 0], [0, 0, 0]],
        "edges": [[0, 1], [1, 2]],
        "labels": [1, 0, 0],
        "split": [2, 0, 1],
    }


@pytest.mark.parametrize("changes", [{"edges": "0\t3\n"}, {"edges": "u\tv\n"}, {"split": "0\tdev\n"}])
def test_a_bad_line_is_named(tmp_path, changes):
    with pytest.raises(ValueError, match=r"\.tsv, line 1"):
        read(tmp_path, **changes)


if __name__ == "__main__":
    train_two_seeds()
