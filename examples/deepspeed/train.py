"""Fits a line with DeepSpeed, whose ZeRO stage 1 divides the optimizer's state among the processes."""

import json
import os

import deepspeed
import torch

STEPS = 60
BATCH_SIZE = 64


def main() -> None:
    # On CPUs, DeepSpeed would otherwise compile an extension that only helps processes on the same machine.
    if not torch.cuda.is_available():
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    model = torch.nn.Linear(1, 1)
    engine, _, _, _ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=0.2, betas=(0.5, 0.999), weight_decay=0),
        config={"train_micro_batch_size_per_gpu": BATCH_SIZE, "zero_optimization": {"stage": 1}},
    )
    torch.manual_seed(engine.global_rank)

    for step in range(1, STEPS + 1):
        x = torch.randn(BATCH_SIZE, 1).to(engine.device)
        loss = torch.nn.functional.mse_loss(engine(x), 3 * x + 2)
        engine.backward(loss)
        engine.step()
        # One process reports for each replica, and the server averages the replicas.
        if os.environ["LOCAL_RANK"] == "0":
            print("YARD_REPORT " + json.dumps({"step": step, "metrics": {"loss": loss.item()}}))
    print(f"the slope is {model.weight.item():.1f}, from {engine.world_size} processes")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
