"""`seqpar plan` against traces of the real A14B at 75,600 tokens."""

import pytest

from scripts import trace_real_size
from scripts.trace_real_size import Job
from seqpar.cli.main import main
from seqpar.topology import choose_degrees


@pytest.mark.parametrize(
    ("job", "limit"),
    [
        (Job(2, 2, "sharded"), 36e9),
        (Job(2, 2, "streamed"), 22e9),
        (Job(8, 1, "resident", "l40s"), 80e9),
        (Job(8, 8, "sharded"), 36e9),
    ],
    ids=str,
)
def test_bytes_equal_the_trace_and_memory_is_within_a_tenth(job, limit):
    traced, planned = trace_real_size.trace(job), trace_real_size.planned(job)
    assert traced[1:] == (planned.all_to_all_bytes, planned.ring_bytes, planned.weight_bytes)
    assert abs(planned.memory - traced.memory) <= 0.1 * traced.memory and traced.memory < limit


@pytest.mark.parametrize(
    ("gpu", "gpus", "flag"),
    [("h100", 4, ""), ("a100-40", 4, "--use-fsdp-inference"), ("rtx4090", 2, "--dit-layerwise-offload")],
)
def test_it_names_flags_that_fit(gpu, gpus, flag, capsys):
    assert (
        main(["plan", "--model-path=Wan-AI/Wan2.2-I2V-A14B-Diffusers", "--720p", f"--gpu={gpu}", f"--num-gpus={gpus}"])
        == 0
    )
    lines = capsys.readouterr().out.splitlines()
    assert "75,600 tokens" in lines[0] and "modelled" in lines[1]
    assert [word for word in lines[-1].split() if "fsdp" in word or "offload" in word] == flag.split()


@pytest.mark.parametrize(
    ("world", "options", "expected"),
    [
        (8, {}, (8, 1)),
        (16, {"per_node": 8}, (8, 2)),
        (16, {"per_node": 8, "cfg": 2}, (8, 1)),
        (6, {"heads": 40}, (2, 3)),
        (8, {"ring": 2, "dp": 2}, (2, 2)),
    ],
)
def test_default_degrees_keep_ulysses_within_a_node(world, options, expected):
    assert choose_degrees(world, **options) == expected
