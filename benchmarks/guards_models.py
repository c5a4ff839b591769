"""Real architectures with random weights, in small configurations, for the guards benchmarks.

Each entry gives a model, its inputs by name, and the dimensions that vary.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Case(NamedTuple):
    model: torch.nn.Module
    inputs: dict[str, torch.Tensor]
    dynamic: tuple[int, ...]


def _image(model: torch.nn.Module, dynamic: tuple[int, ...], height: int, width: int) -> Case:
    return Case(model.eval(), {"x": torch.randn(2, 3, height, width)}, dynamic)


def torchvision_model(name: str) -> Case:
    from torchvision import models

    if name == "vit":
        return _image(models.VisionTransformer(32, 8, 1, 2, 32, 64), (0,), 32, 32)
    if name == "swin":
        return _image(models.SwinTransformer([4, 4], 16, [2], [2], [4, 4]), (0,), 32, 32)
    return _image(models.get_model(name, num_classes=10), (0, 2, 3), 160, 192)


def timm_model(name: str, dynamic: tuple[int, ...] = (0, 2, 3), **options: Any) -> Case:
    import timm

    height, width = (160, 192) if len(dynamic) > 1 else (64, 64)
    return _image(timm.create_model(name, num_classes=10, **options), dynamic, height, width)


def transformers_model(name: str, **options: Any) -> Case:
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 100}
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(name, **sizes, **options)
    config.use_cache = False
    inputs = {"input_ids": torch.randint(3, 100, (3, 13))}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(3, 100, (3, 7))
    return Case(transformers.AutoModel.from_config(config).eval(), inputs, (0, 1))


_GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2}
_TORCHVISION = ("alexnet", "vgg11", "resnet18", "squeezenet1_1", "vit", "swin")
_TIMM: dict[str, dict[str, Any]] = {
    "resnet10t": {},
    "mixer_s32_224": {"dynamic": (0,), "img_size": 64},
    "convnextv2_atto": {"depths": (1, 1, 1, 1)},
    "deit_tiny_patch16_224": {"dynamic": (0,), "img_size": 64, "depth": 1},
    "beit_base_patch16_224": {"dynamic": (0,), "img_size": 64, "depth": 1, "embed_dim": 48},
    "cait_xxs24_224": {"dynamic": (0,), "img_size": 64, "depth": 1, "depth_token_only": 1},
}
_TRANSFORMERS: dict[str, dict[str, Any]] = {
    "bert": {"intermediate_size": 64},
    "distilbert": {"hidden_dim": 64},
    "roberta": {"intermediate_size": 64},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 64},
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 8},
    "qwen2": _GROUPED,
    "t5": {"d_ff": 64, "d_kv": 8, "num_decoder_layers": 1},
}
MODELS: dict[str, Callable[[], Case]] = {
    **{f"torchvision/{name}": functools.partial(torchvision_model, name) for name in _TORCHVISION},
    **{f"timm/{name}": functools.partial(timm_model, name, **more) for name, more in _TIMM.items()},
    **{
        f"transformers/{name}": functools.partial(transformers_model, name, **more)
        for name, more in _TRANSFORMERS.items()
    },
}


def compile_case(case: Case, backend: str) -> None:
    for tensor in case.inputs.values():
        for dim in case.dynamic:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
    with torch.no_grad():
        torch.compile(case.model, backend=backend)(**case.inputs)


def export_case(case: Case) -> None:
    shapes = {name: dict.fromkeys(case.dynamic, torch.export.Dim.AUTO) for name in case.inputs}
    torch.export.export(case.model, (), case.inputs, dynamic_shapes=shapes)
