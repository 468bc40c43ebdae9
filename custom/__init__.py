"""Chest CT pneumonia classification from few labels, as a MONAI bundle."""

import os

__version__ = "0.5.0"

# MLflow reads its switch on every call, so this holds even though MONAI imports MLflow first.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch's large tensors, where Linux has them
