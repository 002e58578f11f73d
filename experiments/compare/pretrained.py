"""Pooled last-layer features of pretrained image models from the Hugging Face hub."""

import re

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from ukpjax.torch import activations

_SIDE = 224
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_TIMM_RESNETS = {
    "resnet18": {
        "layer_type": "basic",
        "depths": [2, 2, 2, 2],
        "hidden_sizes": [64, 128, 256, 512],
    },
    "resnet50": {},  # transformers' defaults
}
# timm's names for a ResNet's weights, and transformers'. timm itself would need torchvision.
_RENAMES = (
    (r"^conv1", "embedder.embedder.convolution"),
    (r"^bn1", "embedder.embedder.normalization"),
    (r"^layer(\d)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers"),
    (r"conv(\d)", lambda match: f"layer.{int(match[1]) - 1}.convolution"),
    (r"bn(\d)", lambda match: f"layer.{int(match[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
)


def features(name: str, images: np.ndarray, *, batch_size: int = 10) -> np.ndarray:
    """What the model's classifier would see, for square grey ``images`` with pixels in [0, 1].

    That is the mean over the last feature map of a ResNet, and the class token of a transformer.
    """
    if name.startswith("timm/"):
        model, (mean, std) = _timm_resnet(name), _IMAGENET
    else:
        model = transformers.AutoModel.from_pretrained(name, use_safetensors=True)
        settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
        mean, std = settings["image_mean"], settings["image_std"]
    side = round(images.shape[1] ** 0.5)
    mean, std = (torch.tensor(value).view(3, 1, 1) for value in (mean, std))
    loader = (
        (torch.nn.functional.interpolate(batch, _SIDE, mode="bilinear") - mean) / std
        for batch in torch.tensor(images).view(-1, 1, side, side).split(batch_size)
    )
    pool = "mean" if isinstance(model, transformers.ResNetModel) else "first"
    return activations(model, loader, layers="", pool=pool)[""]


def _timm_resnet(name: str) -> transformers.ResNetModel:
    architecture = name.removeprefix("timm/").partition(".")[0]
    if architecture not in _TIMM_RESNETS:
        raise ValueError(f"of timm's models only {list(_TIMM_RESNETS)} can be read; got {name}")
    weights = {}
    for key, value in load_file(hf_hub_download(name, "model.safetensors")).items():
        if not key.startswith("fc."):
            for pattern, replacement in _RENAMES:
                key = re.sub(pattern, replacement, key)
            weights[key] = value
    model = transformers.ResNetModel(transformers.ResNetConfig(**_TIMM_RESNETS[architecture]))
    model.load_state_dict(weights)
    return model
