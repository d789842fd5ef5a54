"""The private names of torch and diffusers that we rely on still do what we need."""

import pytest
import torch
from torch import nn

from seqpar import torch_private
from seqpar.torch_private import patches


def test_no_ddp_is_active_outside_one():
    assert torch_private.active_ddp() is None


def test_a_callback_runs_after_the_backward_pass():
    x, order = torch.ones(1, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: torch_private.after_backward(lambda: order.append("callback")))
    x.register_hook(lambda _: order.append("leaf"))
    y.backward()
    assert order == ["leaf", "callback"]


def test_both_ways_to_compile_a_module_are_seen():
    plain, in_place = nn.Linear(1, 1), nn.Linear(1, 1)
    in_place.compile(backend="eager")
    modules = plain, in_place, torch.compile(plain, backend="eager")
    assert [torch_private.is_compiled(module) for module in modules] == [False, True, True]


def test_dynamo_leaves_eager_functions_alone_and_allows_side_effects():
    tracing = torch_private.eager(lambda: torch.compiler.is_compiling())

    @torch.compile(backend="eager")
    def run(x):
        return torch_private.allow_side_effects(torch.neg, x), tracing()

    assert run(torch.ones(())) == (-1, False)


class Wrapper(torch.Tensor):
    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return NotImplemented


def test_a_wrapper_shows_any_geometry_and_has_no_memory():
    x = torch_private.wrapper(Wrapper, (2, 3), (3, 1), 0, torch.float32, torch.device("cpu"))
    torch_private.set_shape_and_strides(x, (3, 1, 2), (1, 1, 3), 0)
    assert (x.shape, x.stride()) == ((3, 1, 2), (1, 1, 3))
    with pytest.raises(RuntimeError, match="data pointer"):
        x.data_ptr()


def test_what_we_ask_of_operators():
    aten = torch.ops.aten
    assert [x.name for x in torch_private.arguments_of(aten.add_.Tensor) if x.alias_info] == ["self"]
    assert torch_private.is_composite(aten.linear.default) and not torch_private.is_composite(aten.mm.default)
    operators = aten.mm, aten.mm.default, torch.ops.seqpar.gather, torch.ops.seqpar.gather.default
    assert [torch_private.is_custom_op(x) for x in operators] == [False, False, True, True]
    assert {type(x) for x in operators} == torch_private.OPERATOR_TYPES
    assert torch_private.scaled_dot_product_attention is nn.functional.scaled_dot_product_attention


def test_what_we_ask_of_tensors():
    x, order = torch.ones(2, requires_grad=True), []
    y = x * 2
    y[0] = 0
    assert torch_private.version(y) == 1 and torch_private.base_of(y[1]) is y
    x.register_hook(lambda _: order.append("theirs"))
    torch_private.hook_first(x, lambda _: order.append(torch_private.in_backward()))
    y.sum().backward()
    assert order == [True, "theirs"] and torch_private.count_gradient_hooks(x) == 2 and not torch_private.in_backward()


def test_dynamos_operators_that_take_functions_are_known():
    import torch._dynamo  # which defines them

    known = torch.ops.higher_order
    assert torch_private.is_higher_order_op(known.cond) and not torch_private.is_higher_order_op(torch.add)
    assert torch_private.is_traced_checkpoint(known.tag_activation_checkpoint)


def test_transforms_and_tracing_are_seen():
    seen = []

    @torch.compiler.allow_in_graph
    def look(x):
        seen.append((torch_private.is_tracing(), torch_private.is_tracing_again(), torch_private.is_transformed()))
        return -x

    x = look(torch.ones(2))
    torch.vmap(look)(x)
    compiled = torch.compile(function := lambda x: look(x), backend="aot_eager")
    compiled(x)
    assert seen[:4] == [(False, False, False), (False, False, True), (True, False, False), (True, True, False)]
    assert torch_private.uncompiled(compiled) is function
    with torch_private.flagged_as_compiling():
        assert torch.compiler.is_compiling()


def test_a_prepended_hook_stays_first_and_is_first_for_the_compiler_too():
    module = torch.nn.Identity()
    last = module.register_forward_hook(lambda _, args, out: out + 1)
    first = module.register_forward_hook(lambda _, args, out: out * 2, prepend=True)
    torch_private.fix_hook_order(module)
    assert list(dict.keys(torch_private.hooks_of(module)[1])) == [first.id, last.id]
    assert module(torch.ones(())) == 3


def test_checkpoints_and_autograd_functions_can_be_patched(request):
    seen = []

    class Negate(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: -x)

    apply = (lambda x: Negate.apply(x)) if patches.binds_apply_in_c() else Negate.apply  # else it may be bound early
    request.addfinalizer(
        patches.patch_checkpoints(lambda again: (lambda *args: seen.append("again") or again(*args), False))
    )
    request.addfinalizer(
        patches.patch_autograd_functions(lambda cls, apply, args, kwargs: seen.append(cls) or apply(*args))
    )
    x = torch.ones((), requires_grad=True)
    torch.utils.checkpoint.checkpoint(lambda x: apply(x.sin()), x, use_reentrant=False).backward()
    own = getattr(torch.utils.checkpoint, "_NoopSaveInputs", None)  # torch 2.11's checkpoint has a function too
    assert [x for x in seen if x is not own] == [Negate, "again", Negate]


def test_diffusers_keeps_hooks_and_backends_where_we_look():
    import diffusers

    from scripts import model_zoo
    from seqpar.models.adapters import diffusers_compat

    class Mine(diffusers.hooks.ModelHook):
        def post_forward(self, module, output):
            return output

    model = model_zoo.build("WanTransformer3DModel")
    diffusers.hooks.HookRegistry.check_if_exists_or_initialize(model).register_hook(hook := Mine(), "mine")
    ((holder, name),) = diffusers_compat.users_hook_slots([model])
    assert holder[name] == hook.post_forward and diffusers_compat.hooks_of([model]) == [hook]
    with diffusers.attention_backend("_native_math"):
        assert diffusers_compat.chosen_backend(model.modules()) == "reference"


def test_a_plain_backward_pass_is_told_from_autograd_grad():
    x, seen = torch.ones((), requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: seen.append((torch_private.is_accumulating(), torch_private.backward_pass_id())))
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    assert [accumulating for accumulating, _ in seen] == [False, True] and -1 < seen[0][1] < seen[1][1]
