"""Files that are written straight from the tensors' memory."""

import safetensors.torch
import torch

from widefed.io.tensor_file import write_tensors


def test_any_views_of_one_vector_are_read_back_as_they_were(tmp_path):
    generator, path = torch.Generator().manual_seed(0), tmp_path / "views.safetensors"
    vector = torch.randn(30, generator=generator)
    (tmp_path / "views.safetensors.partial").write_bytes(b"left by a run that was killed")
    for _ in range(20):
        bounds = torch.randint(31, (6, 2), generator=generator).sort().values.tolist()
        views = {str(k): vector[first : last : 1 + k // 5] for k, (first, last) in enumerate(bounds)}
        views["tied"] = views["0"]
        write_tensors(path, views)
        torch.testing.assert_close(safetensors.torch.load_file(path), views, rtol=0, atol=0)
