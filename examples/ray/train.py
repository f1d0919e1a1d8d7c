"""Fits a line on a Ray cluster. Every node computes the gradient of its own data, and the head averages them."""

import json
import random
import socket

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

STEPS = 60
LEARNING_RATE = 0.1


def loss_and_gradient(seed: int, slope: float, offset: float) -> tuple[float, float, float, str]:
    generator = random.Random(seed)
    inputs = [generator.gauss(0, 1) for _ in range(64)]
    errors = [(slope * x + offset) - (3 * x + 2) for x in inputs]
    loss = sum(error * error for error in errors) / len(inputs)
    slope_gradient = 2 * sum(error * x for error, x in zip(errors, inputs, strict=True)) / len(inputs)
    return loss, slope_gradient, 2 * sum(errors) / len(inputs), socket.gethostname()


def main() -> None:
    # RAY_ADDRESS names the cluster, and all its workers have joined.
    ray.init()
    remote_function = ray.remote(loss_and_gradient)
    on_each_node = [
        remote_function.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False))
        for node in ray.nodes()
    ]

    slope, offset = 0.0, 0.0
    for step in range(1, STEPS + 1):
        results = ray.get([function.remote(seed, slope, offset) for seed, function in enumerate(on_each_node)])
        losses, slope_gradients, offset_gradients, hosts = zip(*results, strict=True)
        slope -= LEARNING_RATE * sum(slope_gradients) / len(results)
        offset -= LEARNING_RATE * sum(offset_gradients) / len(results)
        print("YARD_REPORT " + json.dumps({"step": step, "metrics": {"loss": sum(losses) / len(results)}}))
    print(f"the slope is {slope:.1f}, from {len(set(hosts))} hosts")


if __name__ == "__main__":
    main()
