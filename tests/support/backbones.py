"""Real vision architectures with tiny random weights, saved as Hugging Face saves them."""

import torch

_TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VIT = {**_TRANSFORMER, "intermediate_size": 16, "image_size": 16, "patch_size": 8}


def tiny_backbone(folder, kind="resnet", seed=0):
    import transformers as hf

    torch.manual_seed(seed)
    if kind == "resnet":
        model = hf.ResNetModel(hf.ResNetConfig(embedding_size=16, hidden_sizes=[16], depths=[1]))
    elif kind == "vit":  # A classifier's file has no pooler.
        model = hf.ViTForImageClassification(hf.ViTConfig(**_VIT))
    elif kind == "mae":
        model = hf.ViTMAEModel(hf.ViTMAEConfig(**_VIT))
    else:
        model = hf.CLIPModel(hf.CLIPConfig(text_config=_TRANSFORMER, vision_config=_VIT))
    model.save_pretrained(folder)
    hf.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder
