"""What both ways of training share: the model, its data, and the reports."""

import json

import tensorflow as tf

STEPS = 60
RATE = 0.05


def report(step: int, loss: float) -> None:
    print("YARD_REPORT " + json.dumps({"step": step, "metrics": {"loss": loss}}))


def loss_and_gradient(line: tf.Variable) -> tuple[tf.Tensor, tf.Tensor]:
    """On a new batch. `line` is a slope and an offset."""
    x = tf.random.normal([64])
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((line[0] * x + line[1] - (3 * x + 2)) ** 2)
    return loss, tape.gradient(loss, line)
