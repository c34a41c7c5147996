"""What the server that forks the tests' processes imports, once for all of them.

peft is left out: it looks for Transformer Engine on import, and a test installs our alias first.
"""

import atexit
import gc

import hypothesis  # noqa: F401
import models
import oracle  # noqa: F401
import ranks  # noqa: F401
import torch.distributed.checkpoint  # noqa: F401

models.tiny()  # transformers imports a family on first use

# A collection in a child would otherwise visit, and so copy, every page of these modules.
gc.freeze()
atexit.register(gc.unfreeze)  # or extension modules report leaks at exit
