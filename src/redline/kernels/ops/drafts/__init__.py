"""N-gram drafts, and the kernels that keep a GPU's speculative decoding inside its CUDA graphs."""
