"""Loops in the manner of well-known training code. None names anything to `resumable`.

Each writes its results to OUT/NAME.RANK.pt. The last rank is killed KILLS times in each, as SEED says.
"""

import collections
import copy
import dataclasses
import enum
import itertools
import math
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

import shardkeep
from shardkeep import resumable

X, Y = torch.arange(96.0).view(24, 4).sin(), torch.arange(96.0).view(24, 4).cos()
LOOPS = {}


class Killer:
    def start(self, name):
        self.name, self.points = name, 0
        self.done = len(list(OUT.glob(f"{name}.*.killed")))
        self.due = random.Random(f"{name} {self.done} {os.environ.get('SEED')}").randint(2, 13)

    def __call__(self):
        self.points += 1
        is_due = self.points == self.due and self.done < int(os.environ["KILLS"])
        if is_due and shardkeep.rank() == shardkeep.world_size() - 1:
            (OUT / f"{self.name}.{self.done}.killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)


may_die = shardkeep.transient(Killer())


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 4))


def loop(*builders, trained=list):
    """The function is given each model, and then each one's optimizer."""

    def add(function):
        LOOPS[function.__name__] = function, builders or [mlp], trained
        return function

    return add


def loader(size=6, **options):
    return DataLoader(TensorDataset(X + shardkeep.rank(), Y), size, shuffle=True, **options)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    may_die()
    optimizer.step()
    may_die()


@torch.no_grad()
def evaluate(model):
    model.eval()
    loss = F.mse_loss(model(X), Y).item()
    may_die()
    model.train()
    return loss


@loop()
def nanogpt(model, optimizer):
    def get_batch():
        rows = torch.randint(len(X), (6,))
        return X[rows], Y[rows]

    x, y = get_batch()
    iter_num, best_val_loss, running = 0, 1e9, -1.0
    for _ in resumable(itertools.count()):
        for group in optimizer.param_groups:
            group["lr"] = 0.05 * min((iter_num + 1) / 3, 0.5 + 0.5 * math.cos(iter_num / 4))
        if iter_num % 3 == 0:
            best_val_loss = min(best_val_loss, evaluate(model))
        for _ in range(2):
            loss = F.mse_loss(model(x), y) / 2
            x, y = get_batch()
            loss.backward()
            may_die()
        shardkeep.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        may_die()
        running = loss.item() if running == -1.0 else 0.9 * running + 0.1 * loss.item()
        iter_num += 1
        if iter_num > 9:
            break
    return best_val_loss, running, iter_num


class Titan:
    def __init__(self, model, optimizer):
        self.model, self.optimizer, self.step, self.ntokens_seen, self.norms = model, optimizer, 0, 0, []
        self.schedulers = [lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))]

    def batch_generator(self, data):
        while True:
            for x, y in data:
                self.ntokens_seen += y.numel()
                yield x, y

    def train_step(self, batches):
        self.optimizer.zero_grad()
        for _ in range(2):
            x, y = next(batches)
            F.mse_loss(self.model(x), y).backward()
            may_die()
        norm = shardkeep.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        if self.step % 2:
            evaluate(self.model)
        for scheduler in self.schedulers:
            scheduler.step()
        self.norms.append(norm)

    def train(self):
        batches = shardkeep.iterator(self.batch_generator(loader(size=8)))
        for _ in resumable(range(12)):
            self.step += 1
            self.train_step(batches)
        return self.step, self.ntokens_seen, self.norms


@loop()
def torchtitan(model, optimizer):
    return Titan(model, optimizer).train()


class AverageMeter:
    def __init__(self):
        self.sum = self.count = 0

    def update(self, value, n):
        self.sum, self.count = self.sum + value * n, self.count + n


class ModelEma(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.module = copy.deepcopy(model).eval()

    @torch.no_grad()
    def update(self, model):
        for ours, theirs in zip(self.module.state_dict().values(), model.state_dict().values(), strict=True):
            ours.lerp_(theirs, 0.1)


def train_one_epoch(epoch, model, batches, optimizer, ema):
    losses, num_updates = AverageMeter(), epoch * len(batches)
    for index, (x, y) in enumerate(resumable(batches)):
        mix = np.random.beta(1.0, 1.0)
        output = model(mix * x + (1 - mix) * x.flip(0))
        loss = F.mse_loss(output, y) * (1 + index / 10)
        update(optimizer, loss)
        ema.update(model)
        may_die()
        losses.update(loss.item() + (output > 0).sum().item(), len(x))
        num_updates += 1
        optimizer.param_groups[0]["lr"] = 0.05 / num_updates
    return losses.sum / losses.count


@loop()
def timm(model, optimizer):
    ema, batches, history = ModelEma(model), loader(), []
    for epoch in resumable(range(3)):
        trained = train_one_epoch(epoch, model, batches, optimizer, ema)
        history = sorted([*history, (evaluate(ema.module), trained, f"checkpoint-{epoch}")])[:2]
    return history, ema.state_dict()


class ShadowWeights:
    def __init__(self, parameters):
        self.shadow, self.steps, self.stored = [p.clone().detach() for p in parameters], 0, None

    @torch.no_grad()
    def step(self, parameters):
        self.steps += 1
        for shadow, parameter in zip(self.shadow, parameters, strict=True):
            shadow.sub_((1 - (1 + self.steps) / (10 + self.steps)) * (shadow - parameter))

    def swap_in(self, parameters):
        self.stored = [p.detach().cpu().clone() for p in parameters]
        self.copy(self.shadow, parameters)

    def copy(self, values, parameters):
        for value, parameter in zip(values, parameters, strict=True):
            parameter.data.copy_(value)
            may_die()


@loop()
def diffusers(model, optimizer):
    parameters, generator = list(model.parameters()), torch.Generator().manual_seed(1)
    ema, scheduler, batches = (
        ShadowWeights(parameters),
        lr_scheduler.CosineAnnealingLR(optimizer, 9),
        loader(12),
    )
    global_step, samples, bar = 0, {}, tqdm(range(7), disable=True)
    for epoch in resumable(range(9)):
        for x, _ in resumable(batches):
            noise = torch.randn(x.shape, generator=generator)
            update(optimizer, F.mse_loss(model(x + noise), noise))
            scheduler.step()
            ema.step(parameters)
            bar.update(1)
            global_step += 1
            if global_step >= 7:
                break
        ema.swap_in(parameters)
        samples[epoch] = evaluate(model)
        ema.copy(ema.stored, parameters)
        if global_step >= 7:
            break
    return samples, ema.shadow


def normalized():
    return nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 8)), nn.BatchNorm1d(8), nn.Linear(8, 4)
    )


@loop(normalized, mlp)
def dcgan(net_g, net_d, optimizer_g, optimizer_d):
    g_losses, d_losses, batches = [], [], loader(8)
    for _ in range(3):
        for real, _ in resumable(batches):
            net_d.zero_grad()
            fake = net_g(torch.randn(len(real), 4))
            error_d = F.softplus(-net_d(real)).mean() + F.softplus(net_d(fake.detach())).mean()
            error_d.backward()
            optimizer_d.step()
            may_die()
            net_g.zero_grad()
            error_g = F.softplus(-net_d(fake)).mean()
            error_g.backward()
            may_die()
            optimizer_g.step()
            g_losses.append(error_g.item())
            d_losses.append(error_d.item())
            evaluate(net_g)
    return g_losses, d_losses


@loop(mlp, mlp)
def wgan(net_g, critic, optimizer_g, optimizer_c):
    data, gen_iterations = loader(), 0
    for _ in resumable(range(2)):
        batches = iter(data)
        for _ in resumable(range(2)):
            for _ in range(1 if gen_iterations else 2):
                critic.requires_grad_(True)
                real, _ = next(batches)
                update(optimizer_c, critic(net_g(torch.randn(6, 4)).detach()).mean() - critic(real).mean())
                for parameter in critic.parameters():
                    parameter.data.copy_(parameter.data.clamp(-0.3, 0.3) * 0.99)
                    may_die()
            critic.requires_grad_(False)
            update(optimizer_g, -critic(net_g(torch.randn(6, 4))).mean())
            gen_iterations += 1
    return gen_iterations


@loop(mlp, mlp)
def two_optimizers(body, head, body_optimizer, head_optimizer):
    for x, y in resumable(loader(size=3)):
        F.mse_loss(head(body(x)), y).backward()
        for model, optimizer in ((body, body_optimizer), (head, head_optimizer)):
            shardkeep.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            may_die()


@loop()
def early_stopping(model, optimizer):
    plateau, batches = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3), loader(12)
    best, best_model, best_state, waited = math.inf, None, None, 0
    for epoch in resumable(range(20)):  # noqa: B007
        for x, y in resumable(batches):
            update(optimizer, F.mse_loss(model(x), y))
        loss = evaluate(model)
        plateau.step(loss)
        if loss < best * 0.6:
            best, waited = loss, 0
            best_model, best_state = copy.deepcopy(model), copy.deepcopy(model.state_dict())
        elif (waited := waited + 1) == 5:
            break
    model.load_state_dict(best_state)
    return epoch, best, best_model.state_dict(), optimizer.param_groups[0]["lr"]


class Stage(enum.Enum):
    EASY, HARD = 1, 2


class Noisy(Dataset):
    def __init__(self, noise):
        self.noise, self.rng = noise, np.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return X[index] + self.noise * self.rng.normal(), Y[index]


@loop()
def curriculum(model, optimizer):
    easy, hard = DataLoader(Noisy(0.0), 4), DataLoader(Noisy(0.5), 6, shuffle=True)
    batches, stage, criterion, config = easy, Stage.EASY, F.mse_loss, {"weight": 1.0, "levels": []}
    criteria = [F.mse_loss, F.l1_loss]
    for epoch in resumable(range(5)):
        if epoch == 1:
            batches, stage, criterion, model[1].p = hard, Stage.HARD, criteria[1], 0.5
        for x, y in resumable(batches):
            update(optimizer, criterion(model(x), y) * stage.value * config["weight"])
            batches.dataset.noise += 0.1
        config["weight"] *= 0.9
        config["levels"].append(stage.name)
    return config


@loop(trained=lambda parameters: list(parameters)[2:])
def gradual_unfreezing(model, optimizer):
    model[0].requires_grad_(False)
    model[1].eval()
    for epoch in resumable(range(5)):
        if epoch == 1:
            model.requires_grad_(True).train()
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.003})
        for x, y in resumable(loader(12)):
            update(optimizer, F.mse_loss(model(x), y))
    return [group["lr"] for group in optimizer.param_groups]


Transition = collections.namedtuple("Transition", "state action reward")


class Environment:
    __slots__ = ("rng", "state")

    def __init__(self):
        self.rng, self.state = random.Random(3), np.zeros(4, np.float32)

    def step(self, action):
        self.state[action] += self.rng.random() - 0.5
        return -float(abs(self.state).sum())


steps_done = 0


@loop()
def dqn(policy, optimizer):
    global steps_done
    target, environment = copy.deepcopy(policy).eval(), Environment()
    memory = collections.deque([Transition(X[at % 24], at % 4, 0.0) for at in range(254)], maxlen=260)
    for _ in resumable(range(4)):
        for _ in resumable(range(3)):
            state, steps_done = torch.tensor(environment.state), steps_done + 1
            explores = random.random() < math.exp(-steps_done / 5)
            action = random.randrange(4) if explores else int(policy(state).argmax())
            memory.append(Transition(state, action, environment.step(action)))
            batch = [*random.sample(memory, 3), memory[-2]]
            states, rewards = torch.stack([t.state for t in batch]), torch.tensor([t.reward for t in batch])
            update(optimizer, F.smooth_l1_loss(policy(states)[:, 0], rewards + target(states).detach()[:, 0]))
            if steps_done % 4 == 0:
                target.load_state_dict(policy.state_dict())
                may_die()
    return steps_done, target.state_dict(), [t.reward for t in memory]


@loop(lambda: nn.LSTM(4, 4))
def truncated_backpropagation(model, optimizer):
    hidden, total = None, torch.zeros(())
    for start in resumable(range(0, 24, 2)):
        hidden = hidden and tuple(part.detach() for part in hidden)
        output, hidden = model(X[start : start + 2], hidden)
        loss = F.mse_loss(output, Y[start : start + 2])
        update(optimizer, loss)
        if start % 4:
            model(X)
            may_die()
        total += loss
    return total.detach()


@loop()
def weight_averaging(model, optimizer):
    averaged, batches = swa_utils.AveragedModel(model), loader(12)
    cosine, constant = lr_scheduler.CosineAnnealingLR(optimizer, 5), swa_utils.SWALR(optimizer, 0.01, 2)
    for epoch in resumable(range(6)):
        for x, y in resumable(batches):
            update(optimizer, F.mse_loss(model(x), y))
        if epoch > 1:
            averaged.update_parameters(model)
        (constant if epoch > 1 else cosine).step()
        may_die()
    return averaged.state_dict()


@loop()
def fixmatch(model, optimizer):
    labeled_loader, unlabeled_loader = loader(12), loader(8, generator=torch.Generator().manual_seed(2))
    labeled, unlabeled = iter(labeled_loader), iter(unlabeled_loader)
    for _ in resumable(range(3)):
        for _ in resumable(range(4)):
            try:
                x, y = next(labeled)
            except StopIteration:
                labeled = iter(labeled_loader)
                x, y = next(labeled)
            if (batch := next(unlabeled, None)) is None:
                batch = next(unlabeled := iter(unlabeled_loader))
            update(optimizer, F.mse_loss(model(x), y) + F.mse_loss(model(batch[0]), model(batch[0]).detach()))


class SmoothedValue:
    def __init__(self):
        self.deque, self.total = collections.deque(maxlen=2), 0.0


class MetricLogger:
    def __init__(self):
        self.meters = collections.defaultdict(SmoothedValue)

    def update(self, **values):
        for name, value in values.items():
            self.meters[name].deque.append(value)
            self.meters[name].total += value

    def log_every(self, iterable):
        count = 0
        for item in resumable(iterable):
            yield item
            count += 1  # noqa: SIM113
            self.update(count=count)


@loop()
def torchvision(model, optimizer):
    results, batches = [], loader()
    for epoch in resumable(range(3)):
        logger, warmup = (
            MetricLogger(),
            lr_scheduler.LinearLR(optimizer, total_iters=3) if not epoch else None,
        )
        for x, y in logger.log_every(batches):
            loss = F.mse_loss(model(x), y)
            update(optimizer, loss)
            if warmup is not None:
                warmup.step()
            logger.update(loss=loss.item(), lr=optimizer.param_groups[0]["lr"])
        results.append({name: (meter.total, list(meter.deque)) for name, meter in logger.meters.items()})
    return results


class Contrast(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.calls, self.temperature = mlp(), 0, 1.0
        self.register_buffer("queue", torch.zeros(12, 4))

    def get_extra_state(self):
        return {"temperature": self.temperature}

    def set_extra_state(self, state):
        self.temperature = state["temperature"]

    def forward(self, x, keys):
        logits = self.encoder(x) @ torch.cat([keys, self.queue]).T / self.temperature
        self.queue[self.calls % 2 * 6 :][:6] = keys
        self.calls, self.temperature = self.calls + 1, self.temperature * 0.95
        return F.cross_entropy(logits, torch.arange(6))


@loop(Contrast)
def moco(model, optimizer):
    key_encoder, batches = copy.deepcopy(model.encoder).requires_grad_(False), loader()
    for _ in range(3):
        for x, _ in resumable(batches):
            for query, key in zip(model.encoder.parameters(), key_encoder.parameters(), strict=True):
                key.data.mul_(0.9).add_(query.data * 0.1)
            update(optimizer, model(x, key_encoder(x)))
    return key_encoder.state_dict()


@dataclasses.dataclass
class Record:
    step: int
    margin: torch.Tensor


@loop()
def dpo(policy, optimizer):
    reference, first_loss = copy.deepcopy(policy).eval().requires_grad_(False), evaluate(policy)
    log_beta = torch.zeros((), requires_grad=True)
    beta_optimizer, records, seen = torch.optim.Adam([log_beta], lr=0.1), [], 0

    def count(x):
        nonlocal seen
        seen += len(x)
        return seen

    for x, y in resumable(loader(size=2)):
        margin = (F.mse_loss(reference(x), y) - F.mse_loss(policy(x), y)) * log_beta.exp()
        beta_optimizer.zero_grad()
        update(optimizer, -F.logsigmoid(margin) / first_loss)
        if count(x) % 4:
            evaluate(policy)
        beta_optimizer.step()
        records.append(Record(shardkeep.step() - (records[0].step if records else 0), margin.detach()))
    return seen, log_beta.detach(), [record.margin for record in records], [r.step for r in records[1:]]


class Stream(IterableDataset):
    def __init__(self):
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]

    def __iter__(self):
        while self.at < len(X):
            self.at += 1
            yield X[self.at - 1], Y[self.at - 1]
        self.at = 0


@loop()
def stateful_loaders(model, optimizer):
    loaders = [StatefulDataLoader(TensorDataset(X, Y), 6, shuffle=True), DataLoader(Stream(), 8)]
    for _ in resumable(range(2)):
        for batches in loaders:
            for index, (x, y) in enumerate(tqdm(resumable(batches), disable=True)):
                update(optimizer, F.mse_loss(model(x), y) / (1 + index))


@loop()
def accumulation_with_leftovers(model, optimizer):
    scheduler, waiting, examples = lr_scheduler.OneCycleLR(optimizer, 0.05, 13), 0, list(range(300))
    for _ in resumable(range(4)):
        random.shuffle(examples)
        for start in resumable(range(0, 300, 60)):
            rows = torch.tensor(examples[start : start + 60]) % 24
            F.mse_loss(model(X[rows]), Y[rows]).backward()
            may_die()
            if (waiting := waiting + 1) == 2:
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                waiting = 0
        if waiting:
            optimizer.step()
            evaluate(model)
            scheduler.step()
            optimizer.zero_grad()
            waiting = 0
    return examples


@loop()
def historical_embeddings(model, optimizer):
    rows = torch.arange(4) + 4 * shardkeep.rank()
    for _ in resumable(range(5)):
        for part in resumable(range(2)):
            output = model(X[rows + part] + HISTORY.pull((rows + 4) % 8))
            HISTORY.push(output.detach(), rows)
            update(optimizer, output.square().mean())
        HISTORY.push(HISTORY.pull(rows) / 2, rows)
        HISTORY.flush()
        may_die()
    return HISTORY.pull(torch.arange(8))


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups
        self.state, self.steps = collections.defaultdict(dict), 0

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        self.steps += 1
        for p in self.param_groups[0]["params"] if self.steps % 2 else ():
            slow = self.state[p].setdefault("slow", p.data.clone())
            p.data.copy_(slow.add_(p.data - slow, alpha=0.5))


@loop()
def lookahead_and_a_sum_in_the_optimizers_state(model, optimizer):
    wrapper = Lookahead(optimizer)
    for _ in resumable(range(3)):
        for x, y in resumable(loader()):
            update(wrapper, F.mse_loss(model(x), y))
            for p in model.parameters():
                optimizer.state[p]["sum"] = optimizer.state[p].get("sum", 0) + p.detach()
    return [optimizer.state[p]["sum"] for p in model.parameters()]


def fit(model, optimizer, batches, noise=0):
    best = math.inf
    for x, y in resumable(batches):
        update(optimizer, loss := F.mse_loss(model(x + noise * torch.randn_like(x)), y))
        best = min(best, loss.item())
    return best


@loop()
def self_training(model, optimizer):
    for _ in range(5):
        with torch.no_grad():
            labels = model.eval()(X).sign()
        fit(model.train(), optimizer, DataLoader(TensorDataset(X, labels), 6))


@loop()
def a_search_and_a_final_run(model, optimizer):
    scores = {}
    for noise in (9.0, 0.0, 5.0):
        scores[noise] = fit(model, optimizer, [(X, Y)], noise)
    winner = min(scores, key=scores.get)
    return fit(model, optimizer, loader(2), winner), winner, scores


if __name__ == "__main__":
    OUT, HISTORY = Path(os.environ["OUT"]), shardkeep.History("embeddings", 64, 4)
    torch.manual_seed(0)
    built = {}
    for name, (_, builders, trained) in LOOPS.items():
        if name in os.environ.get("ONLY", name):
            models = [build() for build in builders]
            optimizers = [torch.optim.AdamW(trained(model.parameters()), lr=0.02) for model in models]
            built[name] = list(map(shardkeep.shard, models, optimizers)), optimizers
    for name in resumable(list(built)):
        may_die.start(name)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(shardkeep.rank())
        models, optimizers = built[name]
        result = LOOPS[name][0](*models, *optimizers)
        torch.save([result, [model.state_dict() for model in models]], OUT / f"{name}.{shardkeep.rank()}.pt")
