"""What the order of the stream costs in learning: the held-out action loss of a small model under each order.

An arm of four joints follows a path that its scene decides, with a slow wobble of the operator's that nothing predicts.
The model sees the joints and features of the scene, and predicts the next 96 actions. Only the order of the windows
differs, and it comes from cotrain's own plans. Under one seed, every order has the same data and the same initial
weights, so each is compared with independent windows seed by seed.
"""

import argparse
from functools import cache

import numpy as np
import torch
from cotrain.sampling.passes import Passes
from cotrain.sampling.plan import lane_count
from cotrain.sampling.visits import Visits
from torch import nn

from cotrain.formats.index import EpisodeIndex, IndexBuilder, ScannedEpisode
from cotrain.recipe.mixture import Sampling, Window
from cotrain.sampling.shares import Shares
from cotrain.sampling.windows import Starts, WindowShape

BATCH_SIZE, STEPS, HORIZON = 32, 1200, Window().steps
HELD_OUT, LONGEST, JOINTS, SCENE = 100, 400, 4, 4
# Training episodes, and features of a background. It differs in each episode, and lets the model learn them by heart.
DATA = {"90 episodes": (90, 0), "300 episodes": (300, 0), "300 episodes, each with its own background": (300, 8)}
ORDERS = {
    "independent windows": Sampling(order="visits", windows_per_visit=1),
    "order: visits": Sampling(order="visits"),
    "order: passes (the default)": Sampling(),
    "order: passes, 4 windows a visit": Sampling(windows_per_visit=4),
}


def episodes(rng: np.random.Generator, count: int, background: int) -> tuple[torch.Tensor, torch.Tensor]:
    """What is seen, [count, LONGEST, features], and the joints, [count, LONGEST, JOINTS]."""
    scene, time = rng.uniform(-1, 1, (count, 1, SCENE)), np.arange(LONGEST)[:, None] / 60
    turn, reach = rng.normal(size=(2, SCENE, JOINTS))
    phase = time + rng.uniform(0, 2 * np.pi, (count, 1, 1))
    waves = rng.uniform(0, 2 * np.pi, (3, count, 1, JOINTS))
    wobble = sum(np.sin(speed * time + wave) for speed, wave in zip((0.7, 1.3, 2.3), waves, strict=True))
    joints = np.tanh(scene @ reach) * np.sin(phase + scene @ turn) + 0.1 * wobble
    still = np.concatenate([scene, rng.normal(size=(count, 1, background))], axis=2).repeat(LONGEST, axis=1)
    seen = np.concatenate([joints, np.sin(phase), np.cos(phase), still], axis=2)
    return torch.from_numpy(seen).float(), torch.from_numpy(joints).float()


@cache
def windows(sampling: Sampling, count: int, seed: int) -> torch.Tensor:
    """int64 [STEPS, BATCH_SIZE, 2]: each sample's episode and start."""
    lengths = np.random.default_rng([seed, 1]).integers(150, LONGEST, count)
    scanned = enumerate(ScannedEpisode(length) for length in lengths.tolist())
    index = EpisodeIndex.from_arrays(IndexBuilder(np.arange(len(lengths))).add(scanned).finished(), "", {})
    starts = Starts.of(index, np.ones(len(lengths), bool), WindowShape.of(Window()))
    kind, lanes = Passes if sampling.order == "passes" else Visits, lane_count(sampling.order, BATCH_SIZE)
    plan = kind([starts], Shares.of([{0: 1}], ["arm"]), sampling, seed=seed, lanes=lanes)
    picks = map(plan.pick, range(STEPS * BATCH_SIZE))
    return torch.tensor([(pick.episode, pick.starts[0]) for pick in picks]).reshape(STEPS, BATCH_SIZE, 2)


def held_out_loss(sampling: Sampling, count: int, background: int, seed: int) -> float:
    seen, joints = episodes(np.random.default_rng(seed), count + HELD_OUT, background)
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(seen.shape[2], 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, HORIZON * JOINTS)
    )

    def loss(chosen: torch.Tensor) -> torch.Tensor:
        episode, start = chosen.T
        actions = joints[episode[:, None], start[:, None] + 1 + torch.arange(HORIZON)] - joints[episode, start][:, None]
        return (model(seen[episode, start]) - actions.flatten(1)).square().mean()

    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, betas=(0.95, 0.999))  # DreamZero's betas
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for batch in windows(sampling, count, seed):
        optimizer.zero_grad()
        loss(batch).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        held_out = torch.arange(count, count + HELD_OUT), torch.arange(0, LONGEST - HORIZON, 8)
        return loss(torch.cartesian_prod(*held_out)).item()


def mean_and_error(values: np.ndarray, digits: int) -> str:
    return f"{values.mean():.{digits}f} ± {values.std(ddof=1) / len(values) ** 0.5:.{digits}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)
    print(f"Held-out action loss after {STEPS} steps of {BATCH_SIZE}; ± is one standard error over {len(seeds)} seeds.")
    for title, data in DATA.items():
        losses = np.array([[held_out_loss(sampling, *data, seed) for seed in seeds] for sampling in ORDERS.values()])
        print(f"\n{title}")
        for name, own in zip(ORDERS, losses, strict=True):
            above = mean_and_error(100 * (own / losses[0] - 1), 1)
            print(f"  {name:34}{mean_and_error(own, 4)}; {above}% above independent windows", flush=True)


if __name__ == "__main__":
    main()
