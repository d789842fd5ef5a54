"""Each placement of the weights, in the dtypes that GPUs use."""

from unittest import mock

import pytest
import torch
from diffusers import WanTransformer3DModel

import seqpar
from scripts.model_zoo import randomise
from scripts.support import oracle
from seqpar.families import registry
from seqpar.torch_private import TorchDispatchMode
from seqpar.weights import denoisers, quantization
from seqpar.weights.placement import free_gathered_blocks, place, set_residency
from seqpar.weights.streaming import Residency
from tests.support.ranks import mesh_of


@torch.no_grad()
def _placed(folder, placement):
    checkpoint, generator = registry.locate(folder)[0], torch.Generator().manual_seed(0)
    experts = [denoisers.map_denoiser(checkpoint, name)[0] for name in checkpoint.denoisers]
    place(experts, placement, torch.device("cpu"), torch.bfloat16)
    x, text = (torch.randn(shape, generator=generator).bfloat16() for shape in ((1, 4, 3, 6, 10), (1, 7, 32)))
    for expert in experts:
        seqpar.parallelize(expert, mesh_of(2, 1))
    for active in (0, 1, 1, 0):
        stock = WanTransformer3DModel.from_pretrained(
            f"{folder}/{checkpoint.denoisers[active]}", torch_dtype=torch.bfloat16
        )
        seqpar.parallelize(stock, mesh_of(2, 1))
        found, expected = (model(x, torch.ones(1), text).sample for model in (experts[active], stock))
        assert oracle.max_error(found, expected) == 0 and experts[active].dtype == stock.dtype
        assert [p.dtype for p in experts[active].parameters()] == [p.dtype for p in stock.parameters()]
        assert {p.is_meta for p in experts[active].blocks.parameters()} == {placement != "resident"}
    if placement != "resident":
        whole = sum(p.nbytes for expert in experts for p in expert.blocks.parameters())
        assert whole <= 2 * sum(block.local.nbytes for block in experts[0].streamer.blocks) <= 1.1 * whole
    free_gathered_blocks(experts)
    assert oracle.max_error(experts[0](x, torch.ones(1), text).sample, expected) == 0


@pytest.mark.parametrize("placement", ["resident", "sharded", "parked", "streamed"])
def test_equals_diffusers_own_loading_and_holds_only_its_slice(on_ranks, saved, placement):
    on_ranks(2, _placed, str(saved / "T2V"), placement)


LAYERS = 10
INPUTS = torch.ones(1, 2, 1, 4, 4), torch.ones(1), torch.ones(1, 3, 8)


def deep_experts():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": 8, "ffn_dim": 32, "freq_dim": 8}
    experts = [WanTransformer3DModel(in_channels=2, out_channels=2, num_layers=LAYERS, **sizes) for _ in range(2)]
    randomise(torch.nn.ModuleList(experts)).eval()
    return experts


@torch.no_grad()
def _gathers(placement, blocks, is_lasting):
    """The blocks gathered in each pass of two requests, in which each expert runs twice, and the most slots held."""
    experts = deep_experts()
    expected = [expert(*INPUTS).sample for expert in experts]
    place(experts, placement, torch.device("cpu"), torch.float32)
    set_residency(experts, Residency(blocks, LAYERS, is_lasting))
    streamer, counts = experts[0].streamer, []
    for _ in range(2):
        for active in (0, 0, 1, 1):
            with mock.patch.object(streamer._comm, "all_gather", wraps=streamer._comm.all_gather) as gathers:
                assert torch.equal(experts[active](*INPUTS).sample, expected[active])
            counts.append(gathers.call_count)
        held = len(streamer._slots)
        free_gathered_blocks(experts)
    assert len(streamer._slots) == blocks * is_lasting
    return counts, held


@pytest.mark.parametrize(
    ("placement", "blocks", "is_lasting", "gathers", "slots"),
    [
        ("sharded", 0, False, [10] * 8, 3),
        ("streamed", 4, False, [10, 6] * 4, 7),
        ("sharded", 10, False, [10, 0] * 4, 10),
        ("streamed", 17, True, [10, 0, 10, 0, 3, 0, 3, 0], 17),
        ("sharded", 20, True, [10, 0, 10, 0, 0, 0, 0, 0], 20),
    ],
)
def test_only_the_blocks_that_are_not_resident_are_gathered(on_ranks, placement, blocks, is_lasting, gathers, slots):
    assert on_ranks(2, _gathers, placement, blocks, is_lasting) == [(gathers, slots)] * 2


class ValuesRead(TorchDispatchMode):
    """Counts the values of these tensors that any operator reads."""

    def __init__(self, tensors):
        super().__init__()
        self.addresses = {x.untyped_storage().data_ptr() for x in tensors}
        self.kept, self.count = tensors, 0  # so that no other tensor gets their addresses

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view and isinstance(result, torch.Tensor) and not result.is_meta:
            read = (x for x in args if isinstance(x, torch.Tensor) and not x.is_meta)
            self.count += sum(x.numel() for x in read if x.untyped_storage().data_ptr() in self.addresses)
        return result


@torch.no_grad()
def _share_read(layer):
    def convert(model, path, block):
        for name, linear in quantization.eligible_layers(block).items():
            block.set_submodule(name, layer(linear.weight, linear.bias, torch.bfloat16, uses_matmul=False))

    shares, results = [], []
    for placement in ("resident", "sharded"):
        expert = deep_experts()[0]
        with ValuesRead([x.data for x in expert.blocks.parameters()]) as reads:
            place([expert], placement, torch.device("cpu"), torch.bfloat16, convert=layer and convert)
        shares.append(reads.count)
        results.append(expert(*(x.bfloat16() for x in INPUTS)).sample)
    assert torch.equal(*results)
    return shares[1] / shares[0]


@pytest.mark.parametrize(("layer", "most"), [(None, 0.36), (quantization.Int8Linear, 0.45)], ids=["cast", "int8"])
def test_a_rank_reads_only_its_share_of_sharded_weights(on_ranks, layer, most):
    shares = on_ranks(3, _share_read, layer)
    assert max(shares) < most and sum(shares) >= 0.999
