"""Pools of real CPU processes, joined by gloo."""

import functools
import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import tempfile
import traceback
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqpar

SECONDS = 300
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}  # for CPU ranks, on a machine that has a GPU


@functools.cache
def mesh_of(ulysses=None, ring=None, cfg=1, dp=1):
    return seqpar.init(ulysses, ring, cfg, dp)


def _serve(rank, size, path, pipe):
    os.environ.update(NO_GPU, GLOO_SOCKET_IFNAME="lo", TRITON_INTERPRET="1")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.FileStore(path, size), rank=rank, world_size=size, timeout=timedelta(seconds=SECONDS)
    )
    gc.freeze()  # as in the tests' own process
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((True, function(*args)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Pools:
    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(
            ["seqpar", "seqpar.generate.engine", "seqpar.families.generic.runner", "diffusers.models.transformers"]
        )
        with mock.patch.dict(os.environ, NO_GPU, TRITON_INTERPRET="1"):  # both are read during those imports
            multiprocessing.forkserver.ensure_running()
        self._folder = tempfile.TemporaryDirectory()
        self._pools = {}

    def run(self, size, function, *args):
        if size not in self._pools:
            path, self._pools[size] = tempfile.mkdtemp(dir=self._folder.name) + "/store", []
            for rank in range(size):
                ours, theirs = self._context.Pipe()
                process = self._context.Process(target=_serve, args=(rank, size, path, theirs))
                process.start()
                theirs.close()
                self._pools[size].append((process, ours))
        pipes, results = [pipe for _, pipe in self._pools[size]], {}
        try:
            self._signal(size, signal.SIGCONT)
            for pipe in pipes:
                pipe.send((function, args))
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, SECONDS) or pytest.fail("the ranks hang")
                ok, results[ready[0]] = ready[0].recv()
                if not ok:
                    pytest.fail(f"rank {pipes.index(ready[0])} of {size}:\n{results[ready[0]]}", pytrace=False)
        except BaseException:
            self._stop(size)
            raise
        self._signal(size, signal.SIGSTOP)  # each of gloo's groups polls even when idle, which slows the other tests
        return [results[pipe] for pipe in pipes]

    def _signal(self, size, number):
        for process, _ in self._pools[size]:
            os.kill(process.pid, number)

    def _stop(self, size):
        for process, _ in self._pools.pop(size):
            process.kill()
            process.join()

    def close(self):
        for size in list(self._pools):
            self._stop(size)
        self._folder.cleanup()


def torchruns_variables():
    """Return what torchrun would set for this rank of a pool. Other libraries find their ranks from these."""
    rank, size = dist.get_rank(), dist.get_world_size()
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}  # the ranks are already joined
    return {name: str(value) for name, value in variables.items()}
