"""Reading and writing safetensors and quantization formats."""

__all__: list[str] = []
