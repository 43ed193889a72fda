"""Writing a safetensors file straight from the tensors' memory, where they may not fit twice."""

import errno
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from widefed.io.folder import replacing


def write_tensors(
    path: Path, state: Mapping[str, object], metadata: dict[str, str] | None = None, owner_only: bool = False
) -> None:
    """Replace `path` in one step. Entries that are not tensors are left out."""
    tensors = {
        name: value.detach().cpu().to_dense().contiguous()
        for name, value in state.items()
        if isinstance(value, Tensor)
    }
    # Tensors that overlap, such as tied weights, are copied, since the format has no aliases.
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda entry: entry[1].data_ptr()):
        if tensor.data_ptr() < end:
            tensors[name] = tensor.clone()
        else:
            end = tensor.data_ptr() + tensor.nbytes
    with replacing(path, owner_only) as partial:
        try:
            safetensors.torch.save_file(tensors, partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, str(error).rpartition("I/O error: ")[2]) from error
