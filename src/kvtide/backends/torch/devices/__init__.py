"""Finding, opening and watching a device. Only `base.py` and `cuda.py` import torch when they are imported."""
