"""Data passed from Python: tensors, arrays, PyTorch's Datasets and Hugging Face's."""
