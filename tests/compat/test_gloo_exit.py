"""What ``prepare_to_exit`` assumes of gloo: a barrier holds the calls that were in progress."""

import multiprocessing
import os
import time
import weakref
from unittest.mock import patch

import torch
import torch.distributed as dist

from robust_sb.core.ranks import prepare_to_exit
from tests.processes import in_two_processes


def test_gloos_threads_are_left_no_tensor_to_free(tmp_path):
    queued, start_barrier = multiprocessing.get_context("fork").Event(), dist.barrier

    def barrier(**options):
        work = start_barrier(**options)
        queued.set()
        return work

    def in_each_process(rank):
        if rank == 1:  # Until it joins in, rank 0's call stays in progress.
            assert queued.wait(60)
        tensor = torch.ones(1)
        alive = weakref.ref(tensor)
        dist.all_reduce(tensor, async_op=True)
        del tensor
        with patch.object(dist, "barrier", barrier):
            prepare_to_exit()
        time.sleep(0.1)  # The threads' chance to free it.
        assert rank == 1 or alive().item() == 2

    in_two_processes(in_each_process, tmp_path)


def test_a_process_that_has_left_fails_no_other(tmp_path):
    def leave_unevenly(rank):
        dist.barrier()
        if rank == 0:
            prepare_to_exit()
        os._exit(0)  # Before the barrier that in_two_processes ends with.

    in_two_processes(leave_unevenly, tmp_path)
