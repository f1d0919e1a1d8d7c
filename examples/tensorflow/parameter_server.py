"""The chief hands steps to the workers, and a parameter server holds the model. Only the chief ever exits."""

import tensorflow as tf
from line import RATE, STEPS, loss_and_gradient, report


def main() -> None:
    cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if cluster.task_type != "chief":
        tf.distribute.Server(cluster.cluster_spec(), cluster.task_type, cluster.task_id, protocol="grpc").join()
        return

    strategy = tf.distribute.ParameterServerStrategy(cluster)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        line = tf.Variable([0.0, 0.0])
    print(f"the model is on {line.device}")

    def descend() -> tf.Tensor:
        loss, gradient = loss_and_gradient(line)
        line.assign_sub(RATE * gradient)
        return loss

    train = tf.function(lambda: strategy.run(descend))
    for step in range(1, STEPS + 1):
        report(step, float(coordinator.schedule(train).fetch()))


if __name__ == "__main__":
    main()
