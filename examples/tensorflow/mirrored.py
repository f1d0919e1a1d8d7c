"""Every replica trains in step with the others. The strategy finds them in TF_CONFIG."""

import os
import tempfile

import tensorflow as tf
from line import RATE, STEPS, loss_and_gradient, report


def main() -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        line = tf.Variable([0.0, 0.0], aggregation=tf.VariableAggregation.MEAN)
    done = tf.Variable(0)
    state = tf.train.Checkpoint(line=line, done=done)
    if latest := os.environ.get("YARD_LATEST_CHECKPOINT"):
        state.restore(latest)
    # All must save, and only the chief's is kept. At a retry, the manager's own list counts as a report.
    folder = os.environ["YARD_CHECKPOINT_DIR"] if os.environ["YARD_ROLE"] == "chief" else tempfile.mkdtemp()
    manager = tf.train.CheckpointManager(state, folder, max_to_keep=2)
    print(f"one of {strategy.num_replicas_in_sync} starts after step {int(done)}")

    def descend() -> tf.Tensor:
        loss, gradient = loss_and_gradient(line)
        line.assign_sub(RATE * gradient)
        return loss

    train = tf.function(lambda: strategy.run(descend))
    for step in range(int(done) + 1, STEPS + 1):
        report(step, float(train()))
        if step % 20 == 0:
            done.assign(step)
            manager.save(checkpoint_number=step)


if __name__ == "__main__":
    main()
