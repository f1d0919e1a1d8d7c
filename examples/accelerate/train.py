"""Fits a line with Accelerate, which finds the other processes from the variables that torchrun sets."""

import json

import torch
from accelerate import Accelerator

STEPS = 60


def main() -> None:
    # Accelerate trains on several CPU machines only if it is told to use the CPU.
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    line = torch.nn.Linear(1, 1)
    model, optimizer = accelerator.prepare(line, torch.optim.SGD(line.parameters(), lr=0.1))
    torch.manual_seed(accelerator.process_index)

    for step in range(1, STEPS + 1):
        x = torch.randn(64, 1).to(accelerator.device)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), 3 * x + 2)
        accelerator.backward(loss)
        optimizer.step()
        # One process reports for each replica, and the server averages the replicas.
        if accelerator.is_local_main_process:
            print("YARD_REPORT " + json.dumps({"step": step, "metrics": {"loss": loss.item()}}))
    print(f"the slope is {line.weight.item():.1f}, from {accelerator.num_processes} processes")
    accelerator.end_training()


if __name__ == "__main__":
    main()
