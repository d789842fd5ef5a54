"""The forward pass on int8 codes. Each rank rounds its own q, k and v once, and nothing rounds them again.

The codes and their scales take the same steps in separate buffers, so that the codes stay aligned for the kernel.
"""

from typing import Any

from torch import Tensor

from seqpar_kernels import quantized
from seqpar_kernels.contract import AttentionInputs, Scales
from seqpar_kernels.fused import int8
from seqpar_kernels.fused.int8 import Quantized
from seqpar_kernels.local import KernelInput

from ..comm import Comm, Transfer
from ..comm.base import join_transfers
from .context import RankContext
from .loops import ForwardLoop, InputExchange
from .steps import Attend, Post, Return


class Int8ForwardLoop(ForwardLoop):
    """Runs attention on mean-centred keys. `quantized.undo_centring` then corrects `lse` and applies the sinks."""

    def __init__(self, context: RankContext, inputs: AttentionInputs, mean: Tensor, comm: Comm, want_lse: bool) -> None:
        codes, scales = (
            context.redistributed(AttentionInputs(*tensors), comm)
            for tensors in zip(*quantized.quantize_inputs(inputs, mean))
        )
        super().__init__(context, codes, want_lse, inputs.q.dtype)
        self._scales = InputExchange(context, scales)
        # For each round, the tensors that have been widened for the kernel. Several steps may read one buffer.
        self._widened: dict[int, dict[str, Any]] = {}
        self._out_scales: Tensor | None = None  # if the output is sent as codes too, `out` holds those
        queries = context.schedule.queries
        if context.wire == "int8" and (context.ulysses.comm.size > 1 or queries.assigned != queries.shards):
            self.out, self._out_scales = Quantized.empty(self.out, *self.out.shape)

    def post(self, step: Post) -> Transfer[Any]:
        return join_transfers([super().post(step), self._scales.post(step)])

    def receive(self, posted: Post, received: Any) -> None:
        if posted.kind != "outputs":
            super().receive(posted, received[0])
            self._scales.receive(posted, received[1])
            self._widened.setdefault(posted.round, {}).pop("kv", None)

    def block(self, step: Attend) -> KernelInput:
        q, k, v = map(Quantized, self.tensors_for(step), self._scales.tensors_for(step))
        widened = {} if step.keys == "own" else self._widened[step.round]
        if self.context.kernel.kernels.takes_codes:
            if "kv" not in widened:
                widened["kv"] = quantized.widen_values(v)
            values, value_scales = widened["kv"]
            return self.context.kernel_input(step, q.codes, k.codes, values, Scales(q.scales, k.scales, value_scales))
        if "q" not in widened:
            widened["q"] = int8.dequantize(q, self.dtype)
        if "kv" not in widened:
            widened["kv"] = int8.dequantize(k, self.dtype), int8.dequantize(v, self.dtype)
        return self.context.kernel_input(step, widened["q"], *widened["kv"])

    def return_results(self, step: Return) -> Transfer[Any]:
        if step.queries != "others":
            del self._scales.arrived[step.round], self._widened[step.round]
        return super().return_results(step)

    def send_out(self, out: Tensor, step: Return) -> Transfer[Any]:
        if self._out_scales is None:
            return super().send_out(out, step)
        ulysses, heads = self.context.ulysses, self.context.rounds[step.round]
        parts = zip(int8.quantize(out), (self.out, self._out_scales))
        return join_transfers(
            [ulysses.to_token_shards(x, ulysses.q_shard(into, heads), step.queries) for x, into in parts]
        )

    def shard_of_out(self, comm: Comm) -> Tensor:
        if self._out_scales is None:
            return super().shard_of_out(comm)
        restored = (self.context.schedule.queries.restore_shard(x, comm) for x in (self.out, self._out_scales))
        return int8.dequantize(Quantized(*restored), self.dtype)
