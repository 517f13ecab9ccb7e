"""Kernels that note their launch and allocate their results. Each kind of call is worked out only once."""

import sys
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from megadeep.errors import UserError
from megadeep.plan.events import HostCopy
from tests.standin.hollow.costs import describe, place_of
from tests.standin.hollow.memory import SMALL_COUNTS, is_hollow, is_registered, replace_kernel
from tests.standin.host_view import on_host
from tests.standin.races import tensors_in

_NO_KERNELS = {"empty", "empty_strided", "is_set_to", "record_stream", "resize_", "set_", "_fused_sdp_choice"}
_NO_KERNELS |= {"scaled_dot_product_attention"}  # It chooses a back end, and calls that.
_SYNCHRONISING = {"_local_scalar_dense", "_unique2", "bincount", "equal", "masked_select", "nonzero"}
_OFFSETS = {  # their places among the arguments
    torch.ops.aten._flash_attention_forward.default: slice(3, 5),
    torch.ops.aten._flash_attention_backward.default: slice(6, 8),
}
_GPU = torch.device("cuda", 0)


def install(trace):
    replace_kernel("resize_", _resize)
    # A CPU takes a list tensor by tensor, where CUDA has one kernel for it.
    lists = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::_foreach_")}
    for full_name in lists.union(torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")):
        namespace, _, name = full_name.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten" and packet not in _NO_KERNELS:
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if packet in _SYNCHRONISING:
                replace_kernel(name, partial(_read, trace, op))
            elif not op.is_view:
                replace_kernel(name, partial(_launch, trace, op, {}))


def _resize(tensor, size, **options):
    """Only empty tensors are ever resized."""
    return tensor if list(tensor.shape) == list(size) else tensor.set_(tensor.new_empty(size))


def _read(trace, op, *args, **options):
    trace.synchronise(f"{op._opname} at {place_of(sys._getframe(1))}")
    if any(map(is_hollow, tensors_in(args))):
        answers = {"equal": True, "_local_scalar_dense": 0}
        if op._opname not in answers:
            raise _needs_values(op, sys._getframe(1))
        return answers[op._opname]
    return _computed(op, args, options)


def _launch(trace, op, known, *args, **options):
    caller = sys._getframe(1)
    if op is torch.ops.aten.copy_.default and args[0].is_cuda != args[1].is_cuda:
        return _copy_across(trace, caller, *args, **options)
    offsets = _offsets(op, args) if op in _OFFSETS else ()
    key = caller.f_code, caller.f_lasti, _signature(args), *options, _signature(options.values()), offsets
    if key not in known:
        meta_args, meta_options = tree_map(_on_meta, (args, options))
        try:
            result = _call(op, meta_args, meta_options)
        except (
            NotImplementedError
        ) as error:  # Its result's shape depends on values, as with a mask for an index.
            raise _needs_values(op, caller) from error
        outputs = {each.name: meta_options[each.name] for each in op._schema.arguments if each.is_out}
        known[key] = describe(op, meta_args, meta_options, result, place_of(caller), offsets), result, outputs
    kernel, result, outputs = known[key]
    trace.launch(kernel)
    for name, output in outputs.items():
        if options[name].shape != output.shape:
            options[name].set_(_like(output))
    arguments = tensors_in([*args, *options.values()])
    if kernel.moved <= 2 * SMALL_COUNTS and not any(map(is_hollow, arguments)):
        return _computed(op, args, options)
    if not op._schema.is_mutable:
        return _like(result) if isinstance(result, Tensor) else tree_map_only(Tensor, _like, result)
    if result is None:
        return None
    written = [options[name] for name in outputs] or args[:1]
    return written[0] if len(written) == 1 else tuple(written)


def _offsets(op, args):
    """A variable-length attention's work follows from their values."""
    offsets = tensors_in(args[_OFFSETS[op]])
    if any(map(is_hollow, offsets)):
        raise UserError(
            "a dry run cannot hold the offsets of so many documents in a micro-batch; "
            "`megadeep plan` can still estimate this model"
        )
    return tuple(tuple(on_host(each).tolist()) for each in offsets)


def _needs_values(op, caller):
    return UserError(
        f"a dry run holds no values, but {op} needs them (under {place_of(caller)}); "
        "`megadeep plan` can still estimate this model"
    )


def _copy_across(trace, caller, to, source, non_blocking=False):
    """It stops the host unless it is asked not to, and the host's side is pinned."""
    host = source if to.is_cuda else to
    offloaded = to.numel() and is_registered(host)
    if offloaded and to.dtype != source.dtype:  # The GPU converts, through a temporary.
        if to.is_cuda:
            return to.copy_(source.to(_GPU, non_blocking=non_blocking))
        source = source.to(to.dtype)
    if offloaded:
        trace.events.append(HostCopy(trace.stream, host.nbytes, to.is_cuda))
    if to.numel() and not (non_blocking and host.is_pinned()):
        trace.synchronise(f"copy to {to.device.type} at {place_of(caller)}")
    if not is_hollow(to) and not (offloaded and to is host):
        _on_cpu(to).copy_(torch.zeros(()) if offloaded or is_hollow(source) else _on_cpu(source))
    return to


def _signature(values):
    return tuple(
        (value.shape, value.stride(), value.dtype)
        if isinstance(value, Tensor)
        else _signature(value)
        if isinstance(value, list | tuple)
        else value
        for value in values
    )


def _call(op, args, options):
    """On the CPU or the meta device, where no GEMM has a wider result than its operands."""
    if op._overloadname == "Tensor" and not isinstance(args[-1], Tensor):  # A wrapped number came unwrapped.
        return op.overloadpacket(*args, **options)
    if not (op._opname.endswith("mm") and op._overloadname.startswith("dtype")):
        return op(*args, **options)
    *operands, dtype = args
    factors = {key: value for key, value in options.items() if key != "out"}
    result = op.overloadpacket(*(operand.to(dtype) for operand in operands), **factors)
    return options["out"].copy_(result) if "out" in options else result


def _computed(op, args, options):
    """With values, by the CPU's kernel."""
    originals = {}

    def lower(value):
        originals[id(alias := _on_cpu(value))] = value
        return alias

    def back(result):
        if id(result) in originals:
            return originals[id(result)]
        if not is_hollow(copy := _like(result)):
            on_host(copy).copy_(result)
        return copy

    on_cpu = tree_map(lower, (args, options))
    return tree_map_only(Tensor, back, _call(op, *on_cpu))


def _like(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_GPU)


def _on_meta(value):
    if isinstance(value, Tensor) and value.is_cuda:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _on_cpu(value):
    if isinstance(value, Tensor) and value.is_cuda:
        return on_host(value)
    return torch.device("cpu") if isinstance(value, torch.device) else value
