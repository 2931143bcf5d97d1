"""Step time, memory and losses, beside the peers."""

import itertools
from statistics import median

from bench_runs import Case, Run, interleave, measure, peak_mib, step_seconds
from bench_tables import Target, table

PEERS = ("fsdp2", "deepspeed")
REFERENCE = Case("fp32", "default", "ddp")
MAX_DRIFT = {"bf16": 0.05, "fp32": 0.001}
MIN_SPEED_UP = {("fp32", "tuned"): 1.35}
MAX_OVER_FLOOR = {("bf16", "tuned"): 1.3, ("fp32", "tuned"): 1.2}

# The peers have no such settings, so they run only where the work differs.
SETTINGS = {
    "two ranks in one pod": ("replicas=1", "ranksPerPod=2"),
    "the smallest cache": ("chunks.cacheSize=1",),
    "no standby": ("recovery.standby=false",),
}
OTHER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIGURES = ["Contender", "Step (s)", "x floor", "Speed-up", "Peak PSS (MiB)"]


def ratios(case: Case, runs: dict[Case, list[Run]]) -> tuple[float | None, float | None, float | None]:
    """A step's time over the floor's; and its speed over that of the faster sharded peer, and of DDP."""
    others = {
        other.contender: step_seconds(rounds)
        for other, rounds in runs.items()
        if other == case._replace(contender=other.contender, settings=())
    }
    own, peer = step_seconds(runs[case]), min(map(others.get, PEERS)) if others.keys() >= {*PEERS} else None
    floor, ddp = others.get("floor"), others.get("ddp")
    return floor and own / floor, peer and peer / own, ddp and ddp / own


def figures(case: Case, runs: dict[Case, list[Run]]) -> list[str]:
    over_floor, speed_up, _ = ratios(case, runs)
    numbers = [step_seconds(runs[case]), over_floor, case.contender != "floor" and speed_up]
    return [case.contender, *(f"{n:.2f}" if n else "" for n in numbers), str(peak_mib(runs[case]))]


def drift(rounds: list[Run], losses: list[float]) -> float:
    errors = [abs(a - b) for run in rounds for a, b in zip(run.losses, losses, strict=True)]
    # max() would hide a NaN.
    return max(errors, key=lambda error: (error != error, error))


def targets(case: Case, runs: dict[Case, list[Run]], losses: list[float]):
    (over_floor, speed_up, over_ddp), error = ratios(case, runs), drift(runs[case], losses)
    limit = MAX_DRIFT[case.precision]
    yield f"loss within {limit} of fp32 DDP's", f"{error:.4f}", error <= limit
    if case.recipe == "compiled":
        if speed_up:
            yield "faster than FSDP2 and DeepSpeed", f"{speed_up:.2f}x", speed_up > 1
        return
    if speed_up and (least := MIN_SPEED_UP.get(case[:2])):
        yield f"{least}x as fast as the faster of FSDP2 and DeepSpeed", f"{speed_up:.2f}x", speed_up >= least
    if over_floor and (most := MAX_OVER_FLOOR.get(case[:2])):
        yield f"within {most}x of the floor", f"{over_floor:.2f}x", over_floor <= most
    if over_ddp and case.allocator == "tuned":
        yield "faster than DDP", f"{over_ddp:.2f}x", over_ddp > 1
    if theirs := runs.get(case._replace(contender="fsdp2")):
        share = peak_mib(runs[case]) / peak_mib(theirs)
        yield "no more memory than FSDP2", f"{share:.2f}x", share <= 1


def training(args):
    cases = list(
        itertools.starmap(Case, itertools.product(args.precisions, args.allocators, args.contenders))
    )
    compiled = [case._replace(recipe="compiled") for case in cases if case.allocator == args.allocators[-1]]
    runs = interleave(cases + compiled, args)
    reference = REFERENCE._replace(allocator=args.allocators[0])
    losses = (runs[reference][0] if reference in runs else measure(reference, args)).losses
    rows, found = [], []
    for case, rounds in runs.items():
        medians = [median(run.seconds) for run in rounds]
        error = f"{drift(rounds, losses):.4f}" if case.contender != "floor" else ""
        mode = "compiled" if case.recipe == "compiled" else "eager"
        rows.append(
            [*case[:2], mode, *figures(case, runs), f"{min(medians):.2f} to {max(medians):.2f}", error]
        )
        if case.contender == "shardkeep":
            name = f"{case.precision}, {case.allocator} allocator, {mode}"
            found += [Target(f"{name}: {claim}", *rest) for claim, *rest in targets(case, runs, losses)]
    return table(["Precision", "Allocator", "Blocks", *FIGURES, "Rounds (s)", "Loss drift"], rows), found


def variants(args):
    usual = [Case(args.precisions[0], args.allocators[0], name) for name in args.contenders if name != "ddp"]
    ours = usual[0]._replace(contender="shardkeep")
    names = dict.fromkeys(usual, "as above")
    names |= {ours._replace(settings=settings): name for name, settings in SETTINGS.items()}
    names |= {case._replace(model=OTHER_MODEL): "SmolLM2-135M" for case in usual}
    runs = interleave(names, args)
    rows, errors = [], []
    for case, rounds in runs.items():
        theirs = runs.get(case._replace(contender="fsdp2", settings=()))
        error = [drift(rounds, theirs[0].losses)] if theirs and case.contender == "shardkeep" else []
        rows.append([names[case], *figures(case, runs), "".join(f"{e:.4f}" for e in error)])
        errors += error
    # Each of the two may drift from fp32.
    limit = 2 * MAX_DRIFT[ours.precision]
    target = Target(
        f"every variant's loss within {limit} of FSDP2's",
        f"{max(errors, default=0):.4f}",
        all(e <= limit for e in errors),
    )
    return table(["Variant", *FIGURES, "Loss drift"], rows), [target] if errors else []


def memory(args):
    """With a large batch the peak is as backward starts, when FSDP2 holds little but its shards."""
    ours = Case(args.precisions[0], "default", "shardkeep", sequences=8)
    no_standby, no_cache = SETTINGS["no standby"], SETTINGS["the smallest cache"]
    names = {
        ours._replace(contender="fsdp2"): "FSDP2",
        ours: "shardkeep",
        ours._replace(settings=no_standby): "with no standby",
        ours._replace(settings=no_standby + no_cache): "and the smallest cache",
    }
    peaks = [peak_mib(rounds) for rounds in interleave(names, args).values()]
    rows = [
        [name, str(peak), f"{peak / peaks[0]:.2f}"] for name, peak in zip(names.values(), peaks, strict=True)
    ]
    return table(["Four times the batch", "Peak PSS (MiB)", "x FSDP2"], rows), []


def muon(args):
    theirs, ours = (Case(args.precisions[0], "default", name, recipe="muon") for name in ("ddp", "shardkeep"))
    runs = interleave([theirs, ours], args)
    rows = [[case.contender, f"{step_seconds(runs[case]):.2f}", str(peak_mib(runs[case]))] for case in runs]
    speed_up = step_seconds(runs[theirs]) / step_seconds(runs[ours])
    share, error = peak_mib(runs[ours]) / peak_mib(runs[theirs]), drift(runs[ours], runs[theirs][0].losses)
    limit = 2 * MAX_DRIFT[ours.precision]
    return table(["Muon and AdamW", "Step (s)", "Peak PSS (MiB)"], rows), [
        Target("with Muon, faster than DDP", f"{speed_up:.2f}x", speed_up > 1),
        Target("with Muon, less memory than DDP", f"{share:.2f}x", share < 1),
        Target(f"with Muon, a loss within {limit} of DDP's", f"{error:.4f}", error <= limit),
    ]


def clipping(args):
    ours, stock = (Case(args.precisions[0], "tuned", "shardkeep", recipe=r) for r in ("adamw", "stock-clip"))
    seconds = {case: step_seconds(rounds) for case, rounds in interleave([ours, stock], args).items()}
    rows = [["shardkeep's", f"{seconds[ours]:.2f}"], ["torch's", f"{seconds[stock]:.2f}"]]
    ratio = seconds[stock] / seconds[ours]
    target = Target("a step with torch's clip within 2% of one with ours", f"{ratio:.3f}x", ratio <= 1.02)
    return table(["Clip", "Step (s)"], rows), [target]
