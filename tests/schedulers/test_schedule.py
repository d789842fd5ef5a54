"""What is sent, computed and held, and in which order, seen through a recording Comm."""

import collections
import threading

import pytest
import torch

import seqpar
from scripts.support import oracle
from scripts.support.threads import ThreadComm, run_in_threads
from seqpar.comm import Transfer
from seqpar.schedulers import rounds
from seqpar_kernels.local import LocalKernel

Event = collections.namedtuple("Event", "kind name size")


@pytest.fixture
def record(monkeypatch):
    """Returns each rank's events for one call: "post" and "wait" with the bytes sent, "compute" with its scores."""
    monkeypatch.setattr(rounds, "CPU_FLOPS", 1)
    local, post, attend = threading.local(), ThreadComm._post, LocalKernel._call

    def recording_post(comm, sends, receives):
        event = Event("post", comm._name[0], sum(x.nbytes for x in sends.values()))
        local.events.append(event)
        transfer = post(comm, sends, receives)
        return Transfer(lambda: (local.events.append(event._replace(kind="wait")), transfer.wait())[1])

    def recording_attend(kernel, block, kernel_call, *rest):
        (q, k, *_), causal = block, kernel_call.causal
        scores = torch.ones(q.shape[1], k.shape[1]).tril(k.shape[1] - (q.shape[1] if causal else 0)).sum()
        local.events.append(Event("compute", "", int(scores) * q.shape[2]))
        return attend(kernel, block, kernel_call, *rest)

    monkeypatch.setattr(ThreadComm, "_post", recording_post)
    monkeypatch.setattr(LocalKernel, "_call", recording_attend)

    def run(ulysses, ring, overlap=True, wire=None, **call):
        qkv, options = oracle.inputs(**{"tokens": 64 * ulysses * ring, "batch": 1, "heads": 8} | call)

        def job(mesh):
            local.events, mesh.overlap, shards = [], overlap, [mesh.shard(x) for x in qkv]
            seqpar.attention(*shards, mesh=mesh, lengths=[64] * mesh.size, wire=wire, **options)
            return local.events

        return run_in_threads(job, ulysses, ring)

    return run


def sent(events):
    return sum(event.size for event in events if event.kind == "post")


@pytest.mark.parametrize("degrees", [(2, 1), (4, 1), (1, 4), (2, 3)], ids=str)
def test_every_transfer_is_posted_before_the_compute_that_hides_it(record, degrees):
    for events in record(*degrees):
        in_flight = []  # each with whether compute has run since it was posted
        for event in events:
            if event.kind == "post":
                in_flight.append([event[1:], False])
            elif event.kind == "compute":
                in_flight = [[transfer, True] for transfer, _ in in_flight]
            else:
                assert in_flight.pop([transfer for transfer, _ in in_flight].index(event[1:]))[1], events
        assert not in_flight and sent(events)


def test_without_overlap_ulysses_is_one_packed_exchange_one_kernel_call_and_one_return(record):
    shard = 64 * 8 * 16 * 4
    for events in record(4, 1, overlap=False):
        assert [event.kind for event in events] == ["post", "wait", "compute", "post", "wait"]
        assert (events[0].size, events[3].size) == (3 * shard * 3 // 4, shard * 3 // 4)


def test_a_ring_passes_one_block_at_a_time_and_gqa_keys_are_not_repeated(record):
    head = 64 * 16 * 4
    assert {event[1:] for event in record(1, 4, overlap=False, kv_heads=2)[0] if event.kind == "post"} == {
        ("ring", 2 * 2 * head)
    }
    assert sent(record(2, 1, kv_heads=2)[0]) == (4 + 1 + 1 + 4) * head


@pytest.mark.parametrize("degrees", [(1, 2), (1, 8), (2, 4)], ids=str)
def test_causal_work_is_balanced(record, degrees):
    work = [sum(e.size for e in events if e.kind == "compute") for events in record(*degrees, causal=True)]
    tokens = 64 * len(work)
    assert sum(work) == 8 * tokens * (tokens + 1) // 2 and max(work) <= 1.1 * sum(work) / len(work)


def test_a_wire_that_is_lossy_or_unknown_is_refused_where_it_cannot_serve():
    qkv, _ = oracle.inputs()
    with pytest.raises(ValueError, match=r"wire must be None .* or 'int8', got 'fp8'"):
        seqpar.attention(*qkv, mesh=seqpar.init(), wire="fp8")
    with pytest.raises(ValueError, match=r"wire.*backward"):
        seqpar.attention(qkv[0].requires_grad_(), *qkv[1:], mesh=seqpar.init(), wire="int8")


def test_the_in_process_comm_catches_misused_buffers():
    def swap(mesh, mistake):
        comm, send, receive = mesh.groups.ring, torch.ones(3), torch.zeros(3)
        transfer = comm.send_recv({1 - comm.rank: send}, {1 - comm.rank: receive})
        early = receive.clone()
        if mistake == "overwrites":
            send += 1
        if mistake != "forgets":
            transfer.wait()
        return early.isnan().all() and receive.tolist() == [1, 1, 1]

    assert all(run_in_threads(lambda mesh: swap(mesh, None), ring=2))
    for mistake, message in (("overwrites", "changed while"), ("forgets", "never waited")):
        with pytest.raises(RuntimeError, match=message):
            run_in_threads(lambda mesh, mistake=mistake: swap(mesh, mistake), ring=2)
