"""The fork server of `processes.py` imports this module. It must not import tta_bench."""

import gc
import importlib

gc.disable()
for name in ("matplotlib", "pandas", "sklearn", "timm", "torch._dynamo"):
    importlib.import_module(name)
gc.freeze()
gc.enable()
