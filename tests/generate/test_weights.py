"""Each placement of the weights, in the dtypes that GPUs use."""

import pytest
import torch
from diffusers import WanTransformer3DModel

import seqpar
from scripts.support import oracle
from seqpar.families import registry
from seqpar.weights import denoisers
from seqpar.weights.placement import free_gathered_blocks, place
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
