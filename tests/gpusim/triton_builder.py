"""The operations of Triton's interpreter, on values that have a last axis for the programs.

That axis has a length of 1 where all programs hold the same value, so a scalar is an array of one dimension, as it is
in Triton's own interpreter, and its elementwise operations need no change.
"""

import dataclasses
import types

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_E4M3_VALUES = np.array([(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)])


class Memory:
    """Loads and stores by address, inside the storages of a kernel's arguments."""

    def __init__(self, storages):
        spans = sorted({(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in storages} | {(0, 0)})
        self._starts, self._ends = np.array(spans, np.uint64).T
        self._overwritten = []

    def _locate(self, addresses, dtype):
        """An array, and the index in it of each address."""
        low, high = addresses.min(), addresses.max()
        first, last = np.searchsorted(self._starts, [low, high], "right") - 1
        if first == last:
            is_inside = high < self._ends[last]
        else:
            is_inside = (addresses < self._ends[np.searchsorted(self._starts, addresses, "right") - 1]).all()
        if not is_inside:
            raise RuntimeError("CUDA error: an illegal memory access was encountered, in a Triton kernel")
        size = int(high - low) // dtype.itemsize + 1
        interface = {"data": (int(low), False), "shape": (size,), "typestr": dtype.str, "version": 3}
        array = np.asarray(types.SimpleNamespace(__array_interface__=interface))
        return array, ((addresses - low) >> np.uint64(dtype.itemsize.bit_length() - 1)).view(np.int64)

    def load(self, addresses, dtype):
        array, indices = self._locate(addresses, dtype)
        return array[indices]

    def store(self, addresses, values):
        array, indices = self._locate(addresses, values.dtype)
        self._overwritten.append((array, indices, array[indices]))
        array[indices] = values

    def undo_stores(self):
        for array, indices, values in reversed(self._overwritten):
            array[indices] = values

    def keep_stores(self):
        self._overwritten.clear()


class _Descriptor(interpreter.TensorDescHandle):
    def validate(self):
        itemsize = self.base.dtype.element_ty.primitive_bitwidth // 8
        for steps in (self.base.data, *(stride.data * itemsize for stride in self.strides[:-1])):
            assert not (steps % 16).any(), "a tensor descriptor's base and strides must be multiples of 16 bytes"

    def materialize_pointers(self, offsets):
        itemsize = self.base.dtype.element_ty.primitive_bitwidth // 8
        assert not (offsets[-1].data * itemsize % 16).any(), "a block must start at a multiple of 16 bytes"
        pointers, inside = self.base.data, True
        for offset, indices, size, stride in zip(
            offsets, np.indices(self.block_shape, sparse=True), self.shape, self.strides
        ):
            indices = offset.data + indices[..., None]
            pointers = pointers + (indices * stride.data * itemsize).astype(np.uint64)
            inside = inside & (indices >= 0) & (indices < size.data)
        return TensorHandle(pointers, self.base.dtype.scalar), TensorHandle(inside, tl.int1)


def _widen(x):
    """NumPy has no bfloat16, so the interpreter holds one as the upper half of a float32's bits."""
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_bfloat16(values):
    """To the nearest even, as a GPU does. Triton's interpreter truncates."""
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _unsupported(name):
    def refuse(*args):
        raise NotImplementedError(f"the simulated GPU has no Triton {name}; add it to {__file__}")

    return refuse


class Builder(interpreter.InterpreterBuilder):
    def __init__(self, grid, memory):
        super().__init__()
        self.options = dataclasses.replace(self.options, sanitize_overflow=False)  # as in a compiled kernel
        self.grid_dim, self.memory = grid, memory
        self.programs = None  # the flat indices of those that are running

    def create_get_program_id(self, axis):
        return TensorHandle(np.unravel_index(self.programs, self.grid_dim)[axis].astype(np.int32), tl.int32)

    # Shapes

    def create_make_range(self, kind, start, stop):
        return TensorHandle(np.arange(start, stop, dtype=np.int32)[:, None], tl.int32)

    def create_splat(self, kind, x):
        return self.create_broadcast(x, kind.shape)

    def create_unsplat(self, x):
        return self.create_reshape(x, (), False)

    def create_broadcast(self, x, shape):
        return TensorHandle(np.broadcast_to(x.data, (*shape, x.data.shape[-1])), x.dtype.scalar)

    def create_reshape(self, x, shape, allow_reorder):
        return TensorHandle(x.data.reshape(*shape, x.data.shape[-1]), x.dtype.scalar)

    def create_trans(self, x, order):
        return TensorHandle(x.data.transpose(*order, len(order)), x.dtype.scalar)

    def create_join(self, a, b):
        return TensorHandle(np.stack(np.broadcast_arrays(a.data, b.data), -2), a.dtype.scalar)

    def create_split(self, x):
        return tuple(TensorHandle(x.data[..., half, :], x.dtype.scalar) for half in (0, 1))

    # Memory

    def create_masked_load(self, pointers, mask, other, *_, **__):
        kind = pointers.get_element_ty()
        dtype = interpreter._get_np_dtype(kind)
        addresses, active, others = np.broadcast_arrays(pointers.data, mask.data, 0 if other is None else other.data)
        if mask.data.all():
            return TensorHandle(self.memory.load(addresses, dtype), kind)
        values = others.astype(dtype)
        if mask.data.any():
            values[active] = self.memory.load(addresses[active], dtype)
        return TensorHandle(values, kind)

    def create_masked_store(self, pointers, values, mask, *_):
        if mask.data.any():
            addresses, active, data = np.broadcast_arrays(pointers.data, mask.data, values.data)
            self.memory.store(addresses[active], data[active].astype(interpreter._get_np_dtype(values.dtype.scalar)))

    def create_make_tensor_descriptor(self, base, shape, strides, block_shape, is_signed, padding="zero"):
        descriptor = _Descriptor(base, shape, strides, block_shape, padding)
        descriptor.validate()
        return descriptor

    # Arithmetic

    def cast_impl(self, x, kind):
        if kind.scalar == tl.bfloat16:
            return _round_to_bfloat16(_widen(x).data)
        return super().cast_impl(_widen(x), kind)

    def create_fp_to_fp(self, x, kind, rounding):
        """Triton's interpreter drops the carry when it rounds to fp8, which halves the value. A GPU saturates."""
        if kind.scalar != tl.float8e4nv:
            return super().create_fp_to_fp(x, kind, rounding)
        values = np.clip(_widen(x).data.astype(np.float32), -448, 448)
        step = np.exp2(np.floor(np.log2(np.maximum(np.abs(values), 2.0**-6))) - 3)
        exact = (np.rint(values / step) * step).astype(np.float32)
        magnitudes = np.searchsorted(_E4M3_VALUES, np.abs(exact)).astype(np.uint8)  # NaN sorts last, as its code does
        return TensorHandle(magnitudes | np.signbit(exact).astype(np.uint8) << 7, kind.scalar)

    def binary_op(self, a, b, op):
        result = super().binary_op(_widen(a), _widen(b), op)
        if result.data.dtype == np.bool_:
            return TensorHandle(result.data, tl.int1)
        return _round_to_bfloat16(result.data) if a.dtype.scalar == tl.bfloat16 else result

    def unary_op(self, x, op):
        return self.cast_impl(super().unary_op(_widen(x), op), x.dtype)

    def create_dot(self, a, b, total, input_precision, max_num_imprecise_acc):
        def programs_first(x):
            data = np.moveaxis(_widen(x).data, -1, 0)
            if x.dtype.scalar == tl.float32 and input_precision == ir.INPUT_PRECISION.TF32:
                data = (data.view(np.uint32) & 0xFFFFE000).view(np.float32)  # tensor cores drop the last 13 bits
            elif x.dtype.scalar.is_fp8():
                data = interpreter._convert_float(data, x.dtype, tl.float16, None).view(np.float16)
            return np.ascontiguousarray(data, total.data.dtype)

        product = np.moveaxis(programs_first(a) @ programs_first(b), 0, -1)
        return TensorHandle(product + total.data, total.dtype.scalar)


for _name in ("atomic_cas", "atomic_rmw", "cat", "descriptor_gather", "descriptor_scatter", "dot_scaled", "histogram"):
    setattr(Builder, f"create_{_name}", _unsupported(_name))
