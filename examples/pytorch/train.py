"""Fits a line on any number of processes. It reports its loss, and goes on from its checkpoint."""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEPS = int(os.environ.get("STEPS", "100"))
RATE = float(os.environ.get("LR", "0.02"))
SEED = int(os.environ.get("SEED", "1"))
# Stands in for real work, so that there is time to pause it.
SECONDS_PER_STEP = float(os.environ.get("SECONDS_PER_STEP", "0"))


def report(**fields: object) -> None:
    print("YARD_REPORT " + json.dumps(fields))


def batch(step: int, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The same for the same step, so that a resumed run is the run that it would have been."""
    x = torch.randn(64, 1, generator=torch.Generator().manual_seed(hash((SEED, step, rank))))
    return x, 3 * x + 2


def save(state: dict[str, object], step: int) -> None:
    path = Path(os.environ["YARD_CHECKPOINT_DIR"], f"step-{step}.pt")
    torch.save(state, path)
    # Only now is it whole, and so fit to go on from.
    report(step=step, checkpoint=str(path))


def main() -> None:
    # Finds the others by itself, under torchrun and under plain python.
    dist.init_process_group("gloo")
    rank, done = dist.get_rank(), 0
    torch.manual_seed(SEED)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.5)
    if latest := os.environ.get("YARD_LATEST_CHECKPOINT"):
        state = torch.load(latest)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    print(f"rank {rank} of {dist.get_world_size()} starts after step {done}")

    together = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(done + 1, STEPS + 1):
        x, y = batch(step, rank)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(together(x), y)
        loss.backward()
        optimizer.step()
        # One process speaks for each replica. The server averages them.
        if os.environ["LOCAL_RANK"] == "0":
            report(step=step, metrics={"loss": loss.item()})
        if rank == 0 and step % 20 == 0:
            save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, step)
        time.sleep(SECONDS_PER_STEP)

    if rank == 0:
        Path("result.json").write_text(json.dumps({"slope": model.weight.item(), "offset": model.bias.item()}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
