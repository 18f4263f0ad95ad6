"""Runs a test's body as both ranks of a gloo group."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist


def in_two_processes(body, folder):
    """Call ``body(rank)`` in each. If one raises, the other is ended and the error is raised."""
    torch.multiprocessing.start_processes(_as_rank, (body, folder), nprocs=2, start_method="fork")


def _as_rank(rank, body, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    body(rank)
    dist.barrier()
    # The group is left to the fork's exit, which runs no destructor. In torch 2.6 gloo's holds
    # the GIL while it joins a worker, which may need the GIL to free the last call's tensors.
