"""The model that FineTune.java trains. It needs: pip install timm"""

import timm
from torch import nn


def classifier(name: str, classes: int) -> nn.Module:
    """Fetch a model from Hugging Face, and give it a new last layer."""
    model: nn.Module = timm.create_model(name, pretrained=True, num_classes=classes)
    return model
