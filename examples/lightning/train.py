"""Fits a line with PyTorch Lightning, on as many nodes and processes as the job has."""

import json
import os

import lightning
import torch

STEPS = 60
BATCH_SIZE = 64


class Line(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.line = torch.nn.Linear(1, 1)

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(self.line(x), 3 * x + 2)
        # One process reports for each replica, and the server averages the replicas.
        if self.local_rank == 0:
            print("YARD_REPORT " + json.dumps({"step": self.global_step + 1, "metrics": {"loss": loss.item()}}))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main() -> None:
    # Lightning checks these two numbers against what torchrun has started, and does not find them by itself.
    trainer = lightning.Trainer(
        num_nodes=int(os.environ["PET_NNODES"]),
        devices=int(os.environ["PET_NPROC_PER_NODE"]),
        strategy="ddp",
        max_steps=STEPS,
        barebones=True,
    )
    torch.manual_seed(0)
    data = torch.utils.data.DataLoader(torch.randn(BATCH_SIZE * STEPS * trainer.world_size, 1), batch_size=BATCH_SIZE)
    model = Line()
    trainer.fit(model, data)
    print(f"the slope is {model.line.weight.item():.1f}, from {trainer.world_size} processes")


if __name__ == "__main__":
    main()
