"""A Lightning job that reports its metrics and checkpoints, and resumes from its newest checkpoint."""

import os
from pathlib import Path

import pytorch_lightning as lightning
import torch

import marshalyard as my


class MarshalyardCallback(lightning.Callback):
    """After each epoch, saves a checkpoint, and reports it with all that the model has logged."""

    def on_train_epoch_end(self, trainer: lightning.Trainer, module: lightning.LightningModule) -> None:
        path = Path(os.environ["YARD_CHECKPOINT_DIR"], f"step-{trainer.global_step}.ckpt")
        trainer.save_checkpoint(path)
        if trainer.is_global_zero:
            my.report(trainer.global_step, checkpoint=path, **trainer.callback_metrics)


class Line(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(self.layer(x), 3 * x + 2)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main() -> None:
    torch.manual_seed(1)
    trainer = lightning.Trainer(
        max_epochs=int(os.environ.get("EPOCHS", "5")),
        callbacks=[MarshalyardCallback()],
        enable_checkpointing=False,
        logger=False,
    )
    batches = torch.utils.data.DataLoader(torch.randn(64, 1), batch_size=16)
    trainer.fit(Line(), batches, ckpt_path=os.environ.get("YARD_LATEST_CHECKPOINT") or None)


if __name__ == "__main__":
    main()
