"""Trains a small neural network on two spirals, with nothing but Python's standard library.

The variables LR, WIDTH and EPOCHS set the parameters. The program pauses after each epoch, so that it can be watched.
"""

import json
import math
import os
import random
import time
from pathlib import Path

Sample = tuple[float, float, float]

LEARNING_RATE = float(os.environ.get("LR", "0.05"))
WIDTH = int(os.environ.get("WIDTH", "16"))
EPOCHS = int(os.environ.get("EPOCHS", "60"))
PAUSE_SECONDS = float(os.environ.get("PAUSE", "0.05"))


def draw_sample() -> Sample:
    """Returns a point near one of the spirals, and the number of that spiral."""
    label = random.randrange(2)
    radius = random.uniform(0.3, 2)
    angle = 2.2 * radius + math.pi * label + random.gauss(0, 0.35)
    return radius * math.cos(angle), radius * math.sin(angle), label


class Network:
    """A network with one hidden layer. Each unit has two input weights, a bias and an output weight."""

    def __init__(self) -> None:
        self.units = [[random.gauss(0, 1) for _ in range(3)] + [0.0] for _ in range(WIDTH)]

    def step(self, sample: Sample, learning_rate: float) -> tuple[float, bool]:
        """Takes one step of gradient descent. Returns the loss before the step, and whether the guess was right."""
        x, y, label = sample
        activations = [math.tanh(unit[0] * x + unit[1] * y + unit[2]) for unit in self.units]
        logit = sum(unit[3] * activation for unit, activation in zip(self.units, activations, strict=True))
        probability = (1 + math.tanh(logit / 2)) / 2
        error = learning_rate * (probability - label)
        for unit, activation in zip(self.units, activations, strict=True):
            gradient = error * unit[3] * (1 - activation**2)
            for index, change in enumerate([gradient * x, gradient * y, gradient, error * activation]):
                unit[index] -= change
        likelihood = probability if label else 1 - probability
        return -math.log(max(likelihood, 1e-9)), likelihood > 0.5


def run_epoch(network: Network, samples: list[Sample], learning_rate: float) -> tuple[float, float]:
    """Returns the mean loss and the accuracy."""
    losses, hits = zip(*(network.step(sample, learning_rate) for sample in samples), strict=True)
    return sum(losses) / len(samples), sum(hits) / len(samples)


def main() -> None:
    random.seed(1)
    validation_samples = [draw_sample() for _ in range(150)]
    network = Network()
    print(f"\x1b[1mTraining {WIDTH} units with the learning rate {LEARNING_RATE}\x1b[0m")

    for epoch in range(1, EPOCHS + 1):
        loss, _ = run_epoch(network, [draw_sample() for _ in range(60)], LEARNING_RATE)
        val_loss, accuracy = run_epoch(network, validation_samples, 0)
        for tenths in range(11):
            print(f"\repoch {epoch:4} |{'█' * 2 * tenths:20}| {10 * tenths:3}%", end="", flush=True)
            time.sleep(PAUSE_SECONDS / 11)
        print(f"  loss \x1b[33m{loss:.4f}\x1b[0m  accuracy \x1b[32m{accuracy:.1%}\x1b[0m")

        report = {"step": epoch, "metrics": {"loss": loss, "val_loss": val_loss, "accuracy": accuracy}}
        if epoch % 20 == 0:
            checkpoint = Path(f"epoch-{epoch}.json").resolve()
            checkpoint.write_text(json.dumps(network.units))
            report["checkpoint"] = str(checkpoint)
            print(f"\x1b[36mSaved {checkpoint.name}\x1b[0m")
        print("YARD_REPORT", json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
