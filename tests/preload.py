"""The fork server's last import. It does the set-up that each of its children would repeat."""

import atexit
import gc
import sys

from numba.core.registry import cpu_target

# Numba fills its tables of types and functions before it loads the first kernel from its cache.
cpu_target.target_context.refresh()

if "transformers.modeling_utils" in sys.modules:
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    # The first call compiles a thousand regular expressions, for every type of model.
    get_checkpoint_conversion_mapping("llama")

# A child's collector would otherwise walk, and so copy, every object that it inherits.
gc.freeze()
atexit.register(gc.unfreeze)  # Otherwise Triton's bindings report frozen objects as leaks.
