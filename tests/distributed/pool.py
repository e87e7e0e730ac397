"""Processes that form one gloo group over loopback, and run many tests before they end."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import mock

import torch
import torch.distributed as dist

SECONDS = 300  # for a test, on a machine that may be very busy
SETTINGS = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "MOE_GEMM_BACKEND": "reference"}

_pools = {}


def run_on(size, function, /, **arguments):
    """Calls `function(**arguments)` on each of `size` ranks, seeded alike."""
    # A failure may leave ranks in different collectives, so only a pool that succeeds is kept.
    pool = _pools.pop(size, None) or _Pool(size)
    try:
        pool.run(function, arguments)
    except BaseException:
        pool.close()
        raise
    _pools[size] = pool


def close_all():
    while _pools:
        _pools.popitem()[1].close()


class _Pool:
    def __init__(self, size):
        # The slow imports happen once, in the server that the ranks are forked from.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch.distributed.fsdp", "torch._dynamo"])
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, self.folder.name, theirs)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            with mock.patch.dict(os.environ, SETTINGS):  # the server starts with the first rank
                self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, function, arguments):
        """Raises for the first rank that fails, dies or hangs."""
        for pipe in self.pipes:
            pipe.send((function, arguments))
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        while waiting:
            ready = wait(list(waiting), SECONDS)
            assert ready, f"ranks {list(waiting.values())} hang"
            for pipe in ready:
                rank, failure = waiting.pop(pipe), pipe.recv()
                if failure:
                    raise AssertionError(f"on rank {rank}:\n{failure}")

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _serve(rank, size, folder, pipe):
    torch.set_num_threads(1)
    store = dist.FileStore(os.path.join(folder, "store"), size)
    limit = timedelta(seconds=SECONDS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
    while True:
        function, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            function(**arguments)
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)
