"""`redline selftest --gpus N`: checks a machine's links between GPUs, without a model."""
