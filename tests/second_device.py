"""A second device for machines with no GPU. It computes on the CPU, and refuses a CPU's tensor as a GPU does.

Its tensors lie in ordinary memory under another label. It cannot be uninstalled, so it needs a process of its own.
"""

import ctypes
from collections import Counter
from functools import partial

import torch
from torch.utils._pytree import tree_map_only

NAME = "second"
reads = Counter()  # how often the host has had to wait for the device
_DLPACK_HOST, _DLPACK_OTHER = 1, 12
_aten = torch.ops.aten
_libraries = []  # their kernels last as long as they do


class _DlpackHeader(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_index", ctypes.c_int32)]


_open_capsule = ctypes.pythonapi["PyCapsule_GetPointer"]
_open_capsule.argtypes, _open_capsule.restype = [ctypes.py_object, ctypes.c_char_p], ctypes.POINTER(_DlpackHeader)


def _labelled(device_type, tensor):
    """Return the same memory as a tensor of another device."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    header = _open_capsule(capsule, b"dltensor").contents
    header.device_type, header.device_index = device_type, 0
    return torch.utils.dlpack.from_dlpack(capsule)


def _compute(operator, *positional, **named):
    on_host = {}  # the id of each tensor given to the CPU's kernel, to that tensor and its original

    def bring(tensor):
        if tensor.is_cpu and tensor.ndim and operator is not _aten.copy_.default:
            raise RuntimeError(f"{operator} got a tensor that was left on the CPU")
        local = tensor if tensor.is_cpu else _labelled(_DLPACK_HOST, tensor)
        if not tensor.numel():  # an output that the kernel will size
            local = torch.empty(tensor.shape, dtype=tensor.dtype)
        on_host[id(local)] = local, tensor
        return local

    def send(local):
        if id(local) not in on_host:
            return _labelled(_DLPACK_OTHER, local)
        original = on_host[id(local)][1]
        if original.shape != local.shape:
            original.data = _labelled(_DLPACK_OTHER, local)
        return original

    is_copy_to_host = operator is _aten.copy_.default and positional[0].is_cpu
    if is_copy_to_host or operator in (_aten._local_scalar_dense.default, _aten.nonzero.default):
        reads[str(operator)] += 1
    if "device" in named:
        named["device"] = torch.device("cpu")
    positional, named = tree_map_only(torch.Tensor, bring, (positional, named))
    return tree_map_only(torch.Tensor, send, operator(*positional, **named))


def install():
    from gptcli.system import hardware
    from gptcli.training import cost

    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.bfloat16]
    kernels, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, everything])
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    as_on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    for name in {*torch._C._dispatch_get_registrations_for_dispatch_key("CPU"), "aten::copy_"}:
        if name.startswith("aten::"):
            function, _, overload = name.removeprefix("aten::").partition(".")
            operator = getattr(getattr(_aten, function), overload or "default")
            reads_no_data = operator.is_view or function in ("set_", "is_set_to")
            kernel = partial(operator.redispatch, as_on_cpu) if reads_no_data else partial(_compute, operator)
            kernels.impl(operator, kernel, "PrivateUse1")
    hardware._choose_device = lambda name: torch.device("cpu" if name == "cpu" else NAME)
    cost._MAX_PASS_SIZE[NAME] = cost._MAX_PASS_SIZE["mps"]
