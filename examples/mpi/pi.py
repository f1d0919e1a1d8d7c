"""Computes pi with MPI. Each process integrates a part of 4 / (1 + x * x), and the parts are summed."""

import socket

from mpi4py import MPI

INTERVALS = 100_000

world = MPI.COMM_WORLD
midpoints = ((interval + 0.5) / INTERVALS for interval in range(world.rank, INTERVALS, world.size))
part = sum(4 / (1 + x * x) for x in midpoints) / INTERVALS

pi = world.allreduce(part)
hosts = set(world.allgather(socket.gethostname()))
if world.rank == 0:
    print(f"pi is {pi:.6f}, from {world.size} processes on {len(hosts)} hosts")
