"""The GPU's Triton kernels, and the CUDA graphs (`graphs.py`) that launch a whole step."""
