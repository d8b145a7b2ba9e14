"""The CPU's kernels, compiled with Numba. `jit.py` and `intrinsics.py` are what they build on."""
