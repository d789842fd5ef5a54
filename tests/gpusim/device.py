# ruff: noqa
# fmt: off
import atexit, collections, contextlib, ctypes, functools, itertools, math, os, sys, threading, time, types, weakref
from tests.gpusim import native as _native, settings
native = _native.load()
def install(): pass
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

aten, Key, c10d = torch.ops.aten, torch._C.DispatchKey, dist.distributed_c10d
GPUS, ARCH = settings.GPUS, int(os.environ.get("GPUSIM_ARCH", 90))
BYTES, CPU = int(float(os.environ.get("GPUSIM_GB", 80)) * 1e9), torch.device("cpu")
findings, counts, syncs = collections.Counter(), collections.Counter(), collections.Counter()


def where(depth=2):
    found, frame = [], sys._getframe(1)
    while frame and len(found) < depth:
        name = frame.f_code.co_filename
        if name != __file__ and "__torch_" not in frame.f_code.co_name and "/torch/" not in name and "/lib/python3.11/con" not in name:
            found.append(f"{'/'.join(name.split('/')[-2:])}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(found)


def report(text):
    findings[text] += 1
    if findings[text] == 1:
        if text.startswith(("RACE", "FREED")) and (path := os.environ.get("GPUSIM_REPORT")):
            with open(path, "a") as file: file.write(text + "\n")
        print(f"GPUSIM[{os.environ.get('RANK', 0)}] {text}", file=sys.stderr, flush=True)


def summary():
    if os.environ.get("GPUSIM_SYNCS") and counts and os.environ.get("RANK", "0") == "0":
        print("GPUSIM ran:", dict(counts), file=sys.stderr, flush=True)
        for place, n in syncs.most_common(25):
            print(f"GPUSIM host waits: {n} at {place}", file=sys.stderr, flush=True)
    if len(touched := [i for i in range(GPUS) if native.sim_peak(i)]) > 1:
        report(f"this process allocated on GPUs {touched}")
    counts.clear()


atexit.register(summary)

# ---- Streams, as vector clocks -------------------------------------------------------------------------------------
_lock, _host, _ledger, _streams, _ids = threading.RLock(), {}, {}, {}, itertools.count(1)


def _join(clock, other):
    for key, tick in other.items():
        if clock.get(key, 0) < tick:
            clock[key] = tick


def _index(device=None):
    device = torch.device(device) if isinstance(device, str) else device
    index = getattr(device, "index", device) if not isinstance(device, int) else device
    return native.sim_device() if index is None or index < 0 else index


class Stream:
    def __init__(self, device=None, priority=0, stream_id=None, name="side", **_):
        self.device_index, self.stream_id = _index(device), next(_ids) if stream_id is None else stream_id
        self.device, self.key = torch.device("cuda", self.device_index), (self.device_index, self.stream_id)
        self.clock, self.name, self.cuda_stream, self.device_type = {}, name, self.stream_id, 1
        _streams[self.key] = self

    def now(self):
        self.clock[self.key] = native.sim_tick()  # allocations are numbered by the same count
        return self.clock

    def wait_event(self, event):
        _settle(), _join(self.clock, event.clock)

    def wait_stream(self, other):
        _settle(), _join(self.clock, other.now())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        _settle(), _join(_host, self.now())

    def query(self):
        return True

    def __enter__(self):
        self._scope = on_stream(self)
        return self._scope.__enter__()

    def __exit__(self, *error):
        return self._scope.__exit__(*error)


class Event:
    def __init__(self, *_, **__):
        self.clock = {}

    def record(self, stream=None):
        self.clock, self.at = dict((stream or current_stream()).now()), time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        _settle(), _join(_host, self.clock)

    def query(self):
        return True

    def elapsed_time(self, end):
        return 1000 * (end.at - self.at)


def current_stream(device=None):
    index = _index(device)
    return _streams[index, native.sim_stream(index)]


def set_stream(stream):
    native.sim_set_device(stream.device_index), native.sim_set_stream(stream.device_index, stream.stream_id)


@contextlib.contextmanager
def on_stream(stream):
    before = [current_stream(stream.device_index), current_stream()] if stream else []
    stream and set_stream(stream)
    try:
        yield stream
    finally:
        for old in before:
            set_stream(old)


def synchronize(device=None):
    for stream in list(_streams.values()):
        if stream.device_index == _index(device):
            stream.synchronize()


for _i in range(GPUS):
    Stream(_i, stream_id=0, name="default")


def _entry(x):
    if not (base := x.untyped_storage().data_ptr()):
        return None
    number, _, stream, device = (ctypes.c_int64 * 4).from_address(base - 512)
    if number not in _ledger:  # the memory may have been another tensor's, on the stream that allocated it
        home = _streams[device, stream]
        _ledger[number] = types.SimpleNamespace(home=home, born=number, uses={}, recorded=set())
    return _ledger[number]


def _overlap(a, b):
    views = [np.lib.stride_tricks.as_strided(_ORIGIN[o:], (*s, n), (*[i * n for i in t], 1)) for o, s, t, n in (a, b)]
    try:
        return np.shares_memory(*views, max_work=10**5)
    except Exception:
        return True


_ORIGIN = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), (2**40,), (1,))  # addresses only, never read


def launch(stream, name, reads, writes):
    """Enter one kernel, and report any use of its memory on another stream that is not ordered before it."""
    with _lock:
        _settle()
        entries = [(x, write, _entry(x)) for write, side in enumerate((reads, writes)) for x in side if x.numel()]
        _join(clock := stream.clock, _host)
        tick = stream.now()[stream.key]
        place = f"{name} at {where()}"
        for x, write, entry in entries:
            if entry is None:
                continue
            span = x.storage_offset() * x.itemsize, tuple(x.shape), x.stride(), x.itemsize
            if not entry.uses and write and entry.home is not stream and clock.get(entry.home.key, 0) < entry.born:
                report(f"RACE: {place} on {stream.name} writes fresh memory that {entry.home.name} may still be using")
            for other, uses in entry.uses.items():
                if other is not stream:
                    for (theirs, wrote), (at, their_place) in uses.items():
                        if (write or wrote) and at > clock.get(other.key, 0) and _overlap(span, theirs):
                            report(f"RACE: {place} on {stream.name} is unordered after {their_place} on {other.name}")
            entry.uses.setdefault(stream, {})[span, write] = tick, place


def _settle():
    """Freed memory goes back to the stream that allocated it, at once."""
    with _lock:
        while number := native.sim_pop_freed():
            if entry := _ledger.pop(number, None):
                for other, uses in entry.uses.items():
                    if other is not entry.home and other not in entry.recorded:
                        at, place = max(uses.values())
                        if at > max(entry.home.clock.get(other.key, 0), _host.get(other.key, 0)):
                            report(f"FREED EARLY: memory of {entry.home.name} still in use by {place} on {other.name}")


def _host_waits(stream):
    stream.synchronize()
    if os.environ.get("GPUSIM_SYNCS"):
        syncs[where()] += 1


# ---- Operators ------------------------------------------------------------------------------------------------------
_ABOVE = functools.reduce(lambda a, b: a.add(b), [
    Key.PythonTLSSnapshot, Key.AutocastCPU, Key.AutocastCUDA, Key.ADInplaceOrView, Key.AutogradFunctionality,
    Key.AutogradOther, Key.PythonDispatcher], torch._C.DispatchKeySet(Key.Python))


@contextlib.contextmanager
def beneath():
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_ABOVE):
        yield


def host(x):
    """The same memory, as a CPU tensor."""
    if not x.is_cuda:
        return x
    storage = x.untyped_storage()
    if not storage.nbytes():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CPU)
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=x.dtype, device=CPU).set_(memory, x.storage_offset(), x.shape, x.stride())


def upload(x, device):
    new = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
    if size := new.untyped_storage().nbytes():
        ctypes.memmove(new.data_ptr(), x.data_ptr(), size)
    return new


def _map(f, x):
    if isinstance(x, Tensor):
        return f(x)
    return type(x)([_map(f, y) for y in x]) if type(x) in (list, tuple) else x


def _flat(x):
    return [x] if isinstance(x, Tensor) else [z for y in x for z in _flat(y)] if isinstance(x, list | tuple) else []


_METADATA = {"as_strided", "as_strided_", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "resize_", "is_set_to"}
_SCALARS = {"masked_fill_", "fill_", "index_fill_", "_index_put_impl_", "where", "isin", "searchsorted", "bucketize", "linspace", "lerp", "eq_", "pow_"}
_SYNCS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "unique_consecutive", "unique_dim", "bincount"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "convolution", "mv", "addmv"}
_HALVES, _FP8 = (torch.bfloat16, torch.float16), (torch.float8_e4m3fn, torch.float8_e5m2)
SPECIAL, default_generators = {}, []
_pinned = {}


def _kernel(op):
    name, arguments = op._schema.name.partition("::")[2], op._schema.arguments
    if name in _METADATA:
        def metadata(*args, **kwargs):
            with beneath(), torch.cuda.device_of(args[0]) if name in ("resize_", "set_") else contextlib.nullcontext():
                return op.redispatch(torch._C.DispatchKeySet(Key.CPU), *args, **kwargs)
        return metadata
    names, written = [a.name for a in arguments], {a.name for a in arguments if a.is_write}
    of_tensors = [a.name for a in arguments if str(a.type) == "Tensor"]
    base = getattr(aten, name.rstrip("_"), None)
    pointwise = name in _SCALARS or name.startswith(("_foreach", "_fused_")) or any(
        torch.Tag.pointwise in getattr(base, o).tags for o in (base.overloads() if base else ()))
    random = torch.Tag.nondeterministic_seeded in op.tags and name not in SPECIAL

    def run(*args, **kwargs):
        with beneath():
            given = dict(zip(names, args)) | kwargs
            tensors = [(key, x) for key, value in given.items() for x in _flat(value)]
            device = next((x.device for _, x in tensors if x.is_cuda), None) or torch.device("cuda", _index(given.get("device")))
            for key, x in tensors:
                allowed = name == "copy_" or (x.is_cpu and key not in written and (
                    (pointwise and x.ndim == 0) or key == "indices" and name in ("index", "_index_put_impl_") or "philox" in key))
                if x.device != device and not allowed:
                    raise RuntimeError(f"Expected all tensors to be on the same device, but found at least two devices, {device} and {x.device}! ({op}, argument {key})")
            if name in _PRODUCTS and not tensors[0][1].is_floating_point() and not tensors[0][1].is_complex():
                raise RuntimeError(f'"{name}_cuda" not implemented for {tensors[0][1].dtype}')
            if name in ("add", "mul", "div", "sub", "sum", "amax", "abs") and any(x.dtype in _FP8 for _, x in tensors):
                raise RuntimeError(f'"{name}_cuda" not implemented for float8')
            twins, stream = {}, current_stream(device)

            def down(x):
                twin = host(x)
                twins[id(twin)] = x, twin
                return twin

            local = {key: CPU if isinstance(value, torch.device) else _map(down, value) for key, value in given.items()}
            resized = [key for key in written if isinstance(given[key], Tensor) and not given[key].numel()]
            for key in resized:
                local[key] = torch.empty(given[key].shape, dtype=given[key].dtype)
                twins[id(local[key])] = given[key], local[key]
            with _drawing(local, device) if random else contextlib.nullcontext():
                call = [local[key] for key in names[: len(args)]], {key: local[key] for key in kwargs}
                if name in SPECIAL:
                    counts[name] += 1
                    result = SPECIAL[name](op, *call[0], **call[1])
                elif name in _PRODUCTS and not written and len(kinds := {x.dtype for _, x in tensors}) == 1 and (kind := kinds.pop()) in _HALVES:
                    result = op(*_map(Tensor.float, call[0]), **call[1]).to(kind)
                else:  # a Python number in a tensor's place needs another overload
                    numbers = any(isinstance(local.get(key), int | float) for key in of_tensors)
                    result = (op.overloadpacket if numbers else op)(*call[0], **call[1])
            if name == "convolution" and result.ndim > 3:  # cuDNN follows whichever of the two has its channels last
                layouts = {torch._prims_common.suggest_memory_format(x) for x in args[:2]} - {torch.contiguous_format}
                result = result.clone(memory_format=layouts.pop() if layouts else torch.contiguous_format)
            for key in resized:
                if local[key].shape != given[key].shape:
                    host(given[key].resize_(local[key].shape)).copy_(local[key])
            fresh = []

            def up(x):
                if id(x) in twins and written:
                    return twins[id(x)][0]
                fresh.append(x if x.is_meta else upload(x, device))
                return fresh[-1]

            result = _map(up, result)
            sides = [[x for key, x in tensors if x.is_cuda and (key in written) == write] for write in (False, True)]
            launch(stream, name, sides[0], sides[1] + [x for x in fresh if x.is_cuda])
            if name == "copy_" and args[0].is_cuda != args[1].is_cuda:
                if not given.get("non_blocking"):
                    _host_waits(stream)
                elif args[0].is_cpu:
                    report(f"note: a copy to the host that is not waited for, at {where()}")
                else:
                    counts["async uploads, " + ("pinned" if is_pinned(args[1]) else "pageable")] += 1
            elif name in _SYNCS or (name == "index" and any(x.dtype == torch.bool for key, x in tensors if key == "indices")):
                _host_waits(stream)
            return result

    return run


@contextlib.contextmanager
def _drawing(local, device):
    """From the GPU's generator. Its numbers differ from the host's at one seed, as real ones do."""
    generator = local.get("generator") or default_generators[device.index]
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if "generator" in local:
        local["generator"] = None
    with _lock:
        saved = torch.default_generator.get_state()
        torch.default_generator.set_state(generator.get_state())
        try:
            torch.rand(16)
            yield
        finally:
            generator.set_state(torch.default_generator.get_state()), torch.default_generator.set_state(saved)


def _meta(op, *args, **kwargs):
    """CPU tensors laid out as the GPU's results are."""
    like = op(*_map(lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), args), **kwargs)
    return _map(lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).fill_(math.inf if x.is_floating_point() else 0), tuple(like))


def _scores(op, q, k, v, bias, causal, scale):
    flash, efficient = "flash" in op.name(), "efficient" in op.name()
    need = lambda ok, text: ok or (_ for _ in ()).throw(RuntimeError(f"{op.name()}: {text}"))
    need(q.dtype == k.dtype == v.dtype and (q.dtype in _HALVES or efficient and q.dtype == torch.float32), "dtype")
    need(q.numel() and k.numel(), "an empty tensor")
    need(q.shape[1] == k.shape[1] if efficient else q.shape[1] % k.shape[1] == 0, "head counts")
    need(not flash or q.shape[3] == v.shape[3] <= 256, "head size")
    for x in (q, k, v, *([] if bias is None else [bias])):
        steps = [s for s, n in zip(x.stride()[:3], x.shape) if n > 1]
        need(x.stride(3) == 1 and not math.gcd(x.data_ptr(), *(s * x.itemsize for s in steps)) % 16, f"alignment {x.shape} {x.stride()}")
    need(bias is None or (bias.dtype == q.dtype and bias.shape == (*q.shape[:3], k.shape[2])), "the bias's dtype or shape")
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.float() @ k.mT * (scale := q.shape[3] ** -0.5 if scale is None else scale) + (0 if bias is None else bias.float())
    if causal:  # flash aligns bottom-right, and the others top-left
        scores.masked_fill_(~torch.ones(scores.shape[2:], dtype=torch.bool).tril(k.shape[2] - q.shape[2] if flash else 0), -math.inf)
    return scores, k, v, scale


def _attention(op, *args, **kwargs):
    given = dict(zip((a.name for a in op._schema.arguments), args)) | kwargs
    q, k, v = given["query"], given["key"], given["value"]
    scores, keys, values, scale = _scores(op, q, k, v, given.get("attn_bias"), given.get("is_causal"), given.get("scale"))
    result = _meta(op, *args, **kwargs)
    if "backward" not in op.name():
        result[0].copy_(scores.softmax(3).nan_to_num(0) @ values)
        lse = result[1].squeeze(3) if result[1].ndim == 4 else result[1]
        if lse.numel():
            lse[:, :, : q.shape[2]] = scores.logsumexp(3).nan_to_num(neginf=0)
        return result
    lse, dout = given["logsumexp"], args[0].float()
    assert lse.is_contiguous() and lse.dtype == torch.float32 and args[0].dtype == given["out"].dtype == q.dtype
    weights = (scores - lse.flatten(2)[:, :, : q.shape[2], None]).exp()
    dscores = weights * (dout @ values.mT - (dout * given["out"].float()).sum(3, keepdim=True)) * scale
    result[0].copy_(dscores @ keys)
    for into, grad in zip(result[1:3], (dscores.mT @ q.float(), weights.mT @ dout)):
        into.copy_(grad.unflatten(1, (k.shape[1], -1)).sum(2))
    return result


def _scaled_mm(op, a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    rowwise = scale_a.numel() > 1 or scale_b.numel() > 1
    for ok, text in (
        (ARCH >= 89, "is only supported on CUDA devices with compute capability >= 9.0 or 8.9"),
        (a.shape[1] % 16 == 0 and b.shape[1] % 16 == 0, "sizes must be divisible by 16"),
        (a.stride(1) == 1 and b.stride(0) == 1, "only row-major by column-major"),
        (scale_a.dtype == scale_b.dtype == torch.float32, "scales must be float32"),
        (not rowwise or (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1])), "row-wise scales' shapes"),
        (scale_a.is_contiguous() and scale_b.is_contiguous(), "scales must be contiguous"),
        (not rowwise or out_dtype in (*_HALVES, torch.float32), "row-wise output dtype"),
        (bias is None or (bias.dtype in _HALVES and out_dtype != torch.float32), "the bias must be 16-bit, and so the output"),
    ):
        if not ok:
            raise RuntimeError(f"torch._scaled_mm: {text}")
    return ((a.float() * scale_a) @ (b.float() * scale_b) + (0 if bias is None else bias.float())).to(out_dtype or a.dtype)


def _addmm_activation(op, bias, a, b, *, use_gelu=False, **options):
    assert bias.dtype == a.dtype == b.dtype, "mat1, mat2 and the bias must have one dtype"
    product = torch.addmm(bias.float(), a.float(), b.float(), **options)
    return (torch.nn.functional.gelu(product, approximate="tanh") if use_gelu else product.relu()).to(a.dtype)


SPECIAL |= {f"_scaled_dot_product_{kind}_attention{way}": _attention for kind in ("cudnn", "flash", "efficient") for way in ("", "_backward")}
def _rms_norm(op, x, shape, weight, eps):
    assert weight is None or weight.dtype == x.dtype, "the fused RMS norm takes one dtype"
    wide = x.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    rstd = (wide.square().mean(list(range(-len(shape), 0)), keepdim=True) + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * rstd * (1 if weight is None else weight)).to(x.dtype), rstd


def _rms_norm_backward(op, grad, x, shape, rstd, weight, wanted):
    normed, pull = x * rstd, grad.to(rstd.dtype) * (1 if weight is None else weight)
    dx = (pull - normed * (pull * normed).mean(list(range(-len(shape), 0)), keepdim=True)) * rstd
    return dx.to(x.dtype).contiguous(), (grad * normed).reshape(-1, *shape).sum(0).to(x.dtype) if wanted[1] else None


def _layer_norm(op, x, shape, weight, bias, eps):  # a CPU takes mixed dtypes, and keeps its statistics narrow
    if any(y is not None and y.dtype != x.dtype for y in (weight, bias)):
        raise RuntimeError(f"expected scalar type {x.dtype} but found another, in layer_norm")
    wide = lambda y: y.to(torch.promote_types(y.dtype, torch.float32))
    out, *statistics = op(*_map(wide, (x, shape, weight, bias, eps)))
    return out.to(x.dtype), *statistics


def _layer_norm_backward(op, *args):
    return _map(lambda y: y.to(args[1].dtype), op(*_map(lambda y: y.to(args[3].dtype), args)))


def _convolution(op, x, weight, bias, *rest):
    if len({y.dtype for y in (x, weight, bias) if y is not None}) > 1:
        raise RuntimeError(f"Input type ({x.dtype}) and weight or bias type should be the same")
    if x.dtype == torch.float32 and ARCH >= 80 and torch.backends.cudnn.allow_tf32:  # torch's default: 10 bits of mantissa
        x, weight = ((y.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32) for y in (x, weight))
    return op(*_map(Tensor.float if x.dtype in _HALVES else lambda y: y, (x, weight, bias)), *rest).to(x.dtype)


SPECIAL["convolution"] = _convolution
SPECIAL |= {"_fused_rms_norm": _rms_norm, "_fused_rms_norm_backward": _rms_norm_backward}
SPECIAL |= {"native_layer_norm": _layer_norm, "native_layer_norm_backward": _layer_norm_backward}
SPECIAL |= {"_scaled_mm": _scaled_mm, "_addmm_activation": _addmm_activation}
_libraries = [torch.library.Library(space, "IMPL") for space in ("aten", "c10d")]
_ours = {f"aten::{name}" for name in (*SPECIAL, "copy_", "convolution", "convolution_backward")}
for _name in {*torch._C._dispatch_get_registrations_for_dispatch_key("CPU"), *_ours}:
    _packet, _, _overload = _name.removeprefix("aten::").partition(".")
    if _name.startswith("aten::") and "_cpu" not in _name and "mkldnn" not in _name and not torch._C._dispatch_has_kernel_for_dispatch_key(_name, "CUDA"):
        def _lazy(*args, _make=functools.cache(lambda p=_packet, o=_overload: _kernel(getattr(getattr(aten, p), o or "default"))), **kwargs):
            return _make()(*args, **kwargs)
        _libraries[0].m.impl(_name.removeprefix("aten::"), "CUDA", _lazy, False)


# ---- torch.cuda -----------------------------------------------------------------------------------------------------
def is_pinned(x, device=None):
    return x.is_cpu and any(start <= x.data_ptr() < start + size for start, size in _pinned.items())


def pin_memory(x, device=None):
    if not x.is_cpu:
        raise RuntimeError(f"cannot pin '{x.type()}' only dense CPU tensors can be pinned")
    storage = (x := x.clone()).untyped_storage()
    _pinned[storage.data_ptr()] = storage.nbytes()
    weakref.finalize(storage, _pinned.pop, storage.data_ptr(), None)
    return x


def _register(start, size, flags):
    return 712 if start in _pinned else 1 if not size else _pinned.update({start: size}) or 0


def _check_error(code):
    if code:
        raise RuntimeError(f"CUDA error {code}")


def _set_device(index):
    if index >= GPUS:
        raise RuntimeError("CUDA error: invalid device ordinal")
    old = native.sim_device()
    index >= 0 and native.sim_set_device(index)
    return old if index >= 0 else -1


def _properties(device=None):
    shared = {80: 163, 90: 227, 100: 227}.get(ARCH, 99) * 1024
    return types.SimpleNamespace(name=settings.NAME, major=ARCH // 10, minor=ARCH % 10, total_memory=BYTES, multi_processor_count=132,
                                 shared_memory_per_block_optin=shared, warp_size=32, gcnArchName="", uuid="0", L2_cache_size=2**25)


def _lazy_init():
    torch.cuda._initialized = True


def _can_use(params, debug=False):
    return ARCH >= 80 and params.query.dtype in _HALVES and params.query.shape[3] <= (128 if ARCH != 90 else 256)


vars(torch.cuda).update(
    _lazy_init=_lazy_init, init=_lazy_init, _lazy_call=lambda f, **_: f(), is_available=lambda: GPUS > 0, device_count=lambda: GPUS,
    current_device=lambda: native.sim_device(), _exchange_device=_set_device, _maybe_exchange_device=lambda index: _set_device(index),
    Stream=Stream, Event=Event, stream=on_stream, current_stream=current_stream, set_stream=set_stream, synchronize=synchronize,
    default_stream=lambda device=None: _streams[_index(device), 0], get_device_properties=_properties,
    is_bf16_supported=lambda *_, **__: ARCH >= 80, is_current_stream_capturing=lambda: False, empty_cache=lambda: None,
    mem_get_info=lambda device=None: (BYTES - native.sim_allocated(_index(device)), BYTES), check_error=_check_error,
    memory_allocated=lambda device=None: native.sim_allocated(_index(device)), memory_reserved=lambda device=None: native.sim_allocated(_index(device)),
    max_memory_allocated=lambda device=None: native.sim_peak(_index(device)), reset_peak_memory_stats=lambda device=None: native.sim_reset_peak(_index(device)),
    cudart=lambda: types.SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=lambda start: _pinned.pop(start) and 0),
)
vars(torch.cuda.random).update({name: getattr(torch.cuda, name) for name in ("_lazy_init", "_lazy_call", "current_device", "device_count")})
torch._C._cuda_setDevice, torch._C._cuda_getDevice, torch._C._cuda_getDeviceCount = _set_device, lambda: native.sim_device(), lambda: GPUS
torch._C._cuda_getCurrentRawStream = lambda index: native.sim_stream(index)
default_generators += [torch.Generator(f"cuda:{i}") for i in range(GPUS)]
torch.cuda.default_generators, torch.cuda._initialized = tuple(default_generators), False
torch.cuda.nccl.version, torch.version.cuda = lambda: (2, 29, 7), "13.0"
torch.backends.cudnn.version = lambda: 92000
torch.backends.cuda.can_use_cudnn_attention = torch.backends.cuda.can_use_flash_attention = _can_use
torch.accelerator.empty_cache = lambda: None


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _resize_storage(storage, size, real=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return real(storage, size)
    with beneath():  # shrinking only spoils the values
        _bytes_of(storage).resize_(size) if size else host(_bytes_of(storage)).fill_(255)
    return storage


torch.UntypedStorage.resize_ = _resize_storage
torch.UntypedStorage.clone = lambda x: _bytes_of(x).clone().untyped_storage()
Tensor.pin_memory, Tensor.is_pinned = pin_memory, is_pinned
Tensor.record_stream = lambda x, stream: (entry := _entry(x)) and entry.recorded.add(_streams[stream.device_index, stream.stream_id])


# ---- NCCL -----------------------------------------------------------------------------------------------------------
class ProcessGroupNCCL(dist.ProcessGroupGloo):
    Options = type("Options", (), {})
    alive = []

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, timeout=min(options._timeout, c10d.timedelta(seconds=150)))
        self.alive.append(self)
        self.stream, self.twin = None, dist.ProcessGroup(store, rank, size)
        self.twin._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, self)
        self.twin._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        if parent := getattr(options, "split_from", None):
            parent.perform_nocolor_split(None)

    def perform_nocolor_split(self, device):
        self.barrier(dist.BarrierOptions()).wait()  # ncclCommSplit needs all the parent's ranks


class Work(dist.Work):
    """Like ProcessGroupNCCL's, it holds a collective's tensors until it is waited for."""

    alive = []

    def __init__(self, event, held, result):
        super().__init__()
        self.event, self.held = event, (held, result)
        self.alive.append(self)

    def wait(self, timeout=None):
        self.event.wait()
        self.held = None
        return True

    def get_future(self):
        future, result = torch.futures.Future(), self.held[1]
        self.wait(), future.set_result(result)
        return future


_batch = threading.local()
_NCCL = {torch.float32, torch.float64, *_HALVES, *_FP8, torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool}


def _collective(op):
    name, names = op._schema.name.partition("::")[2], [a.name for a in op._schema.arguments]

    def run(*args):
        with beneath():
            at = names.index("process_group")
            group = dist.ProcessGroup.unbox(args[at])
            backend, tensors = group._get_backend(torch.device("cuda")), _flat(args[:at])
            nccl = isinstance(backend, ProcessGroupNCCL)
            if not nccl and name in ("send", "recv_"):
                raise RuntimeError("gloo's send and recv take CPU tensors only (on a GPU: Bad address)")
            for x in tensors if nccl else ():
                if not x.is_cuda or x.dtype not in _NCCL or not aten.is_non_overlapping_and_dense(x) or ("alltoall" in name and not x.is_contiguous()):
                    raise RuntimeError(f"NCCL's {name} refuses {x.device} {x.dtype} {x.shape} {x.stride()}")
                if group.bound_device_id not in (None, x.device):
                    raise RuntimeError(f"Tensor found on device {x.device} but backend constrained to {group.bound_device_id}")
            device, reduces = tensors[0].device, "reduce" in name
            counts[f"nccl {name}" if nccl else f"gloo {name}"] += 1
            if nccl and backend.stream is None:
                backend.stream = Stream(device, name="nccl")
                if name in ("send", "recv_") and group.size() > 2:
                    report(f"note: a group's first operation is point-to-point, at {where()}")
            stream = backend.stream if nccl else current_stream(device)
            stream.wait_stream(current_stream(device))
            launch(stream, name, tensors, [] if name == "send" else _flat(args[0]))
            twin = (backend.twin if nccl else group).boxed()
            local = _map(host, args[:at])
            if at == 2 and "gather" in name:  # NCCL allows the input to lie inside the output
                local = local[0], _map(Tensor.clone, local[1])
            result = op(*local, twin, *args[at + 1 :])
            theirs = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
            if (pending := getattr(_batch, "works", None)) is None:
                theirs.wait()  # the strictest order: what deadlocks here may deadlock there
            else:
                pending.append((theirs, local))
            work = Work(stream.record_event(), tensors, _flat(args[0]))
            if "async_op" in names and not dict(zip(names, args)).get("async_op", True):
                work.event.wait()
            return (args[0], work.boxed()) if isinstance(result, tuple) else work.boxed()

    return run


def batch_isend_irecv(ops, real=dist.batch_isend_irecv):
    _batch.works = pending = []
    try:
        works = real(ops)
    finally:
        _batch.works = None
    for work, _ in pending:
        work.wait()
    return works


for _name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
    if _name.startswith("c10d::") and "monitored" not in _name:
        with contextlib.redirect_stderr(None), __import__("warnings").catch_warnings(action="ignore"):
            _libraries[1].m.impl(_name[6:], "CUDA", _collective(getattr(torch.ops.c10d, _name[6:]).default), False)
vars(c10d).update(_NCCL_AVAILABLE=True, ProcessGroupNCCL=ProcessGroupNCCL, default_pg_nccl_timeout=c10d.timedelta(minutes=10))
dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP has no timer for this device


def split_group(parent_pg=None, split_ranks=(), timeout=None, **_):
    return next((group for group in [dist.new_group(ranks, timeout) for ranks in split_ranks] if isinstance(group, dist.ProcessGroup)), None)


dist.device_mesh.split_group = split_group
dist.batch_isend_irecv, dist.ProcessGroupNCCL = batch_isend_irecv, ProcessGroupNCCL
dist.destroy_process_group = lambda *a, real=dist.destroy_process_group: (summary(), real(*a))[1]

# ---- Triton: its own JIT and autotuner, with the interpreter in the GPU's place ---------------------------------------
_dry = threading.local()


def _patch_triton(triton):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import interpreter as it
    from triton.runtime.jit import JITFunction
    from triton.tools.tensor_descriptor import TensorDescriptor
    import triton.language as tl

    ticks, real_run, builder = itertools.count(), JITFunction.run, it.InterpreterBuilder
    triton.runtime.driver.set_active(types.SimpleNamespace(
        get_current_device=native.sim_device, get_current_stream=lambda _: 0, get_current_target=lambda: GPUTarget("cuda", ARCH, 32),
        get_benchmarker=lambda: lambda call, **_: (call(), call(), [float(next(ticks))] * 3)[2]))
    interpreted = functools.cache(it.InterpretedFunction)
    widen = lambda x: it.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if x.dtype.scalar == tl.bfloat16 else x
    builder.create_dot = lambda self, a, b, *rest, real=builder.create_dot: real(self, widen(a), widen(b), *rest)

    def cast(self, x, kind, real=builder.cast_impl):  # the interpreter truncates bfloat16, where a GPU rounds
        if kind.scalar != tl.bfloat16:
            return real(self, widen(x), kind)
        bits = np.atleast_1d(widen(x).data.astype(np.float32)).view(np.uint32)
        return it.TensorHandle(np.where(np.isnan(bits.view(np.float32)), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)

    builder.cast_impl = cast

    def run(self, *args, grid, warmup, **kwargs):
        tensors, name = [], self.fn.__name__

        def down(x):
            if isinstance(x, TensorDescriptor):
                return TensorDescriptor(down(x.base), x.shape, x.strides, x.block_shape)
            if isinstance(x, Tensor):
                if x.device != torch.device("cuda", native.sim_device()):
                    raise ValueError(f"Pointer argument cannot be accessed from Triton ({x.device} tensor)")
                tensors.append(x)
                return host(x)
            return tuple(map(down, x)) if isinstance(x, tuple) else x

        if os.environ.get("GPUSIM_COMPILE"):
            shared, limit = real_run(self, *args, grid=grid, warmup=True, **kwargs).metadata.shared, _properties().shared_memory_per_block_optin
            if shared > limit:
                raise triton.OutOfResources(shared, limit, "shared memory")
        with beneath():
            local = down(args), {key: down(x) for key, x in kwargs.items()}
            size = grid(dict(zip(self.arg_names, args)) | kwargs) if callable(grid) else grid
            if any(n > 65535 for n in size[1:]):
                raise RuntimeError("Triton Error [CUDA]: invalid argument")
            counts[f"triton {name}"] += 1
            if not getattr(_dry, "on", False):
                before = [host(x).clone() for x in tensors]
                with np.errstate(all="ignore"):
                    interpreted(self.fn).run(*local[0], grid=size, warmup=False, **local[1])
                same = lambda a, b: torch.equal(*(y.contiguous().view(-1).view(torch.uint8) for y in (a, b)))
                launch(current_stream(), name, tensors, [x for x, old in zip(tensors, before) if x.numel() and not same(host(x), old)])

    def nested(self, *args, **kwargs):
        scope = it._patch_lang(self.fn)  # undone again, or the compiler would meet the interpreter's functions
        try:
            return interpreted(self.fn).rewrite()(*args, **kwargs)
        finally:
            scope.restore()

    JITFunction.run, JITFunction.__call__ = run, nested
    it.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    it.GridExecutor._restore_args_dev = lambda *_: None
