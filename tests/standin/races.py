"""Tells csrc/races.h of the work that Python plays. torch's own operators report themselves."""

import torch

from tests.standin.library import checked, loaded


def tensors_in(nested):
    if isinstance(nested, list | tuple):
        return [tensor for part in nested for tensor in tensors_in(part)]
    return [nested] if isinstance(nested, torch.Tensor) else []


def use(name, stream, arguments, written):
    """Work on the stream reads the tensors in `arguments`, and writes those of them that are in `written`."""
    outputs = {id(tensor) for tensor in tensors_in(written)}
    for tensor in tensors_in(arguments):
        checked(loaded().standin_use(name.encode(), tensor._cdata, id(tensor) in outputs, stream))


def record_stream(tensor, stream):
    loaded().standin_record_stream(tensor.untyped_storage()._cdata, stream.cuda_stream)


def install():
    """torch's record_stream takes only torch's own streams, and a CPU build resizes no device storage."""
    resize_on_host = torch.UntypedStorage.resize_

    def resize(storage, size):
        if storage.device.type != "cuda":
            return resize_on_host(storage, size)
        checked(loaded().standin_resize(storage._cdata, size))
        return storage

    torch.Tensor.record_stream, torch.UntypedStorage.resize_ = record_stream, resize
