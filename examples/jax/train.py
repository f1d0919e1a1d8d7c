"""Fits a line with JAX. Each batch is divided among the devices of all processes."""

import json
import os

import jax
import numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec

STEPS = 60
LEARNING_RATE = 0.1


def loss_of(line: jax.Array, x: jax.Array) -> jax.Array:
    return ((line[0] * x + line[1] - (3 * x + 2)) ** 2).mean()


def train_step(line: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(loss_of)(line, x)
    return line - LEARNING_RATE * gradient, loss


def main() -> None:
    # JAX reads JAX_COORDINATOR_ADDRESS by itself.
    jax.distributed.initialize(
        num_processes=int(os.environ["JAX_NUM_PROCESSES"]), process_id=int(os.environ["JAX_PROCESS_ID"])
    )
    across_devices = NamedSharding(Mesh(jax.devices(), ["batch"]), PartitionSpec("batch"))
    generator = numpy.random.default_rng(jax.process_index())

    line = numpy.zeros(2)
    compiled_step = jax.jit(train_step)
    for step in range(1, STEPS + 1):
        x = jax.make_array_from_process_local_data(across_devices, generator.normal(size=64))
        line, loss = compiled_step(line, x)
        print("YARD_REPORT " + json.dumps({"step": step, "metrics": {"loss": float(loss)}}))
    print(f"the slope is {float(line[0]):.1f}, from {jax.process_count()} processes")


if __name__ == "__main__":
    main()
