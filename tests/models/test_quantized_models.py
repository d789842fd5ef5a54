"""Models as ComfyUI's users have them: quantised layers, a stream that is filled by slices, and ranks that differ."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

import seqpar
from scripts.support import oracle
from seqpar.models.follow import tokenwise
from tests.support import models
from tests.support.ranks import mesh_of

pytestmark = pytest.mark.on_each_torch
WIDTH, TOKENS = 32, 97
INT8, FP8 = "TensorWiseINT8Layout", "TensorCoreFP8Layout"


class Block(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.qkv, self.out = linear(WIDTH, 3 * WIDTH), linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (y.unflatten(2, (4, -1)).transpose(1, 2) for y in self.qkv(F.layer_norm(x, (WIDTH,))).chunk(3, 2))
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, linear=nn.Linear):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Linear(4, WIDTH), nn.ModuleList(Block(linear) for _ in range(2))

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = x + block(x)
        return (x,)


def tokens(count=TOKENS):
    return torch.randn(1, count, 4, generator=torch.Generator().manual_seed(1))


def spread(model, x=None, mode=torch.inference_mode, tolerance=1e-5, **options):
    """Compare the second call with one rank's, since the first checks the claims. Return the handle."""
    x = tokens() if x is None else x
    with mode():
        expected, handle = model(x)[0], seqpar.parallelize(model, mesh_of(2, 1), **options)
        model(x)
        assert oracle.relative_l2(model(x)[0], expected) < tolerance
    return handle


def gathered_in_blocks(handle):
    return re.findall(r"gathered at blocks.*", handle.explain())


def share_on_shards(handle):
    return int(re.search(r"linear work: (\d+)% on shards", handle.explain())[1])


class Int8Linear(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.weight = nn.Parameter(QuantizedTensor.from_float(self.weight.data, INT8, per_channel=True), False)


class Fp8Linear(nn.Linear):
    """It rounds its input too, with a fixed scale, as fp8 files that name no scale for it are run."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.weight = nn.Parameter(QuantizedTensor.from_float(self.weight.data, FP8, scale="recalculate"), False)

    def forward(self, x):
        rows = QuantizedTensor.from_float(x.reshape(-1, x.shape[-1]), FP8, scale=torch.ones(()))
        return F.linear(rows, self.weight, self.bias).reshape(*x.shape[:-1], -1)


def _kitchen(linear):
    # A last bit that differs in attention can move an input to the next code.
    handle = spread(Model(linear), tolerance=1e-3)
    assert not gathered_in_blocks(handle) and share_on_shards(handle) == 100


@pytest.mark.parametrize("linear", [Int8Linear, Fp8Linear])
def test_comfy_kitchens_layers_run_on_shards_with_no_registration(on_ranks, linear):
    on_ranks(2, _kitchen, linear)


def through_numpy(x):
    return torch.from_numpy(x.numpy() * 2)


class Opaque(nn.Linear):
    """Following cannot see what it does to its input, so it would gather."""

    def forward(self, x):
        self.rows = x.shape[1]
        return F.linear(x if x.requires_grad else torch.from_numpy(x.numpy()), self.weight, self.bias)


@seqpar.register_tokenwise
class Declared(Opaque):
    pass


class CallsAFunction(nn.Linear):
    def forward(self, x):
        return super().forward(through_numpy(x))


def _classes_and_functions():
    assert gathered_in_blocks(spread(Model(Opaque))) and gathered_in_blocks(spread(Model(CallsAFunction)))
    handle = spread(model := Model(Declared))
    assert not gathered_in_blocks(handle) and share_on_shards(handle) == 100
    assert model.blocks[0].out.rows == mesh_of(2, 1).shard(tokens(), 1).shape[1]
    seqpar.register_tokenwise(through_numpy)
    assert not gathered_in_blocks(spread(Model(CallsAFunction)))


def test_a_declared_class_or_function_gets_shards(on_ranks):
    on_ranks(2, _classes_and_functions)


def _trained():
    model, reference = Model(Declared), Model(Declared)
    seqpar.parallelize(model, mesh_of(2, 1))
    models.assert_same_grads(*(models.backward(m, {"x": tokens()}) | models.grads(m) for m in (model, reference)))


def test_a_declared_class_is_trained_on_all_the_tokens(on_ranks):
    on_ranks(2, _trained)


@seqpar.register_tokenwise
class ScaledByAllTokens(nn.Linear):
    def forward(self, x):
        return super().forward(x / x.square().mean(1, keepdim=True).sqrt())


@seqpar.register_tokenwise
class CountsRows(nn.Linear):
    most_rows = 0

    def forward(self, x):
        self.most_rows = max(self.most_rows, x.shape[1])
        return super().forward(x)


def _claims():
    long = tokens(2 * tokenwise._LONG_SHARD + 10)
    for x in (tokens(), long):
        with pytest.raises(ValueError, match="ScaledByAllTokens is registered as token-wise"):
            spread(Model(ScaledByAllTokens), x)
    model = Model(CountsRows)
    seqpar.parallelize(model, mesh_of(2, 1))
    with torch.no_grad():
        model(long)
    assert model.blocks[0].out.most_rows == long.shape[1] // 2


def test_a_false_claim_raises_and_a_long_sequence_is_checked_on_a_sample(on_ranks):
    on_ranks(2, _claims)


def by_setitem(embedded):
    stream = torch.empty(8 + TOKENS, WIDTH)
    stream[:8], stream[8:] = 0.5, embedded
    return stream


def by_copy(embedded):
    stream = embedded.new_zeros(8 + TOKENS, WIDTH)
    stream.narrow(0, 3, TOKENS).copy_(embedded)
    return stream


def by_addition(embedded):
    stream = torch.ones(8 + TOKENS, WIDTH)
    stream[8:] += embedded
    return stream


def seen_through_an_earlier_view(embedded):
    stream = torch.zeros(8 + TOKENS, WIDTH)
    earlier = stream[:]
    stream[8:] = embedded
    return earlier


class Assembled(Model):
    def __init__(self, fill):
        super().__init__()
        self.fill = fill

    def forward(self, x):
        stream = self.fill(self.embed(x[0]))
        for block in self.blocks:
            update = block(stream[None])[0]
            for start, stop, gate in ((0, 8, 0.3), (8, 8 + TOKENS, 0.7)):
                stream[start:stop].addcmul_(update[start:stop], torch.full((WIDTH,), gate))
        return (stream,)


def _streams():
    for mode in (torch.inference_mode, torch.no_grad):
        for fill in (by_setitem, by_copy, by_addition):
            assert "addcmul_" not in spread(Assembled(fill), mode=mode).explain(), fill
        spread(Assembled(seen_through_an_earlier_view), mode=mode)


def test_a_stream_that_is_filled_by_slices_stays_on_shards_unless_it_has_an_alias(on_ranks):
    on_ranks(2, _streams)


class CodesInABuffer(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.register_buffer("codes", torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8))

    def forward(self, x):
        return F.linear(x, self.codes / 1000)


def _ranks_that_differ():
    def replace_forward(layer):
        layer.forward = lambda x: 2 * F.linear(x, layer.weight)

    changes = [
        (Int8Linear, lambda layer: layer.weight._qdata.neg_(), "weights"),
        (Int8Linear, lambda layer: layer.weight._params.scale.mul_(2), "weights"),
        (CodesInABuffer, lambda layer: layer.codes.neg_(), "weights"),
        (nn.Linear, replace_forward, r"(?s)forward is replaced.*blocks\.1\.out"),
    ]
    for linear, change, message in changes:
        model = Model(linear)
        if dist.get_rank() == 1:
            change(model.blocks[1].out)
        with pytest.raises(ValueError, match=message):
            spread(model, check_weights=message == "weights")
    replace_forward((model := Model()).blocks[1].out)
    spread(model)


def test_quantised_weights_or_a_forward_that_differ_raise_on_every_rank(on_ranks):
    on_ranks(2, _ranks_that_differ)


class PatchedAsItRuns(nn.Linear):
    late = 0.0

    def forward(self, x):
        return F.linear(x, self.weight + self.late, self.bias)


def _other_forms():
    def model():
        made = Model(PatchedAsItRuns)
        if dist.get_rank() == 0:
            made.blocks[1].out.weight.data += 0.01
        else:
            made.blocks[1].out.late = 0.01
        return made

    spread(model(), check_weights=False)
    with pytest.raises(ValueError, match="weights"):
        spread(model())
    with pytest.raises(ValueError, match="check_weights"):
        spread(Model(), check_weights=dist.get_rank() == 0)


def test_equal_weights_in_different_forms_need_check_weights_off_on_every_rank(on_ranks):
    on_ranks(2, _other_forms)
