"""`handle.verify` on a pipeline, and the warning about work that was not spread."""

from unittest import mock

import pytest
import torch

import seqpar
from scripts.support import oracle
from seqpar import schedulers
from seqpar.models.verify import without_tf32
from tests.support import wan
from tests.support.ranks import mesh_of

CALL = {"prompt": wan.PROMPT, "height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2}
CALL |= {"output_type": "latent"}


def _verified(degrees):
    pipe = wan.built_in()
    handle = seqpar.parallelize(pipe, mesh_of(*degrees))
    attention, step = schedulers.attention, pipe.scheduler.step

    def off_by(error):
        return mock.patch.object(schedulers, "attention", lambda *qkv, **rest: attention(*qkv, **rest) * (1 + error))

    def chaotic_step(output, *args, **kwargs):
        return step((1e5 * output).sin(), *args, **kwargs)

    def generate():
        return pipe(**CALL, generator=torch.manual_seed(0)).frames

    with mock.patch.object(pipe.scheduler, "step", chaotic_step):
        expected = generate()
        with off_by(1e-6):
            drift, rounded = oracle.max_error(generate(), expected), handle.verify(**CALL)
    with off_by(0.1):
        wrong = handle.verify(**CALL)
    return drift, rounded, wrong


@pytest.mark.parametrize("degrees", [(2, 1, 1), (2, 1, 2)])
def test_a_wrong_call_is_found_and_rounding_that_the_steps_amplify_is_not(on_ranks, degrees):
    for drift, rounded, wrong in on_ranks(2 * degrees[2], _verified, degrees):
        assert drift > 1e-3 and rounded.ok
        assert not wrong.ok and wrong.max_abs_error > 1e-3


def _tf32_switches():
    backends = torch.backends
    return [x.fp32_precision for x in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)]


def test_tf32_is_off_during_verify_and_put_back_however_it_was_set():
    with without_tf32():  # which also undoes what this test sets
        torch.backends.cudnn.allow_tf32 = True
        torch.set_float32_matmul_precision("high")
        with without_tf32():
            assert _tf32_switches() == ["ieee"] * 3
            assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
        assert torch.backends.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "high"

        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision = "ieee", "tf32"
        before = _tf32_switches()
        with without_tf32():
            assert _tf32_switches() == ["ieee"] * 3
        assert _tf32_switches() == before


def _warnings(follow):
    pipe = wan.built_in()
    seqpar.parallelize(pipe, mesh_of(2, 1), follow=follow)
    with mock.patch("seqpar.models.wrapped.log") as log:
        pipe(**CALL, generator=torch.manual_seed(0))
    return [call.args[0] % call.args[1:] for call in log.warning.call_args_list]


def test_a_built_in_plan_does_not_warn_of_a_small_video_and_a_warning_needs_no_handle(on_ranks):
    """In so small a video, most of the linear work is the prompt's, which stays whole."""
    assert on_ranks(2, _warnings, None) == [[], []]
    warnings, _ = on_ranks(2, _warnings, True)
    assert warnings and all("under 80%" in x and "It gathered at" in x and "handle" not in x for x in warnings)
