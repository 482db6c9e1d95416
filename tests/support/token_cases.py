"""Options and plans that the operators on logits and on a linear head are tried with."""

import torch

LOSS_OPTIONS = [
    {},
    {"reduction": "sum", "scale": 0.37},
    {"reduction": "none", "label_smoothing": 0.1},
    {"weight": True, "z_loss": 1e-2},
    {"weight": True, "label_smoothing": 0.3, "reduction": "none"},
    {"softcap": 5.0, "scale": -1.5, "label_smoothing": 0.2, "z_loss": 1e-3},
]


def loss_options(options, classes, device, dtype=torch.float32):
    weight = (torch.rand(classes) + 0.1).to(device, dtype)
    return {**options, "weight": weight} if options.get("weight") else options


PLANS = [
    {"strategy": "rows", "lanes": 1},
    {"strategy": "rows", "lanes": 32},
    {"strategy": "rows", "lanes": 256},
    {"strategy": "rows", "lanes": 64, "threads": 64, "splits": 3, "join": "cluster"},
    {"strategy": "rows", "lanes": 32, "threads": 64, "splits": 2, "join": "grid"},
    {"strategy": "rows", "access": "scalar", "lanes": 64},
    {"strategy": "rows", "access": "scalar", "lanes": 32, "splits": 3, "join": "cluster"},
    {"strategy": "columns", "lanes": 1},
    {"strategy": "columns", "lanes": 8, "splits": 2, "join": "grid"},
]
