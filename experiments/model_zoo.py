"""Real models at small sizes, for survey.py. Those of transformers and diffusers are in library_zoo.py."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from library_zoo import LIBRARIES, VOCABULARY, Call, Case
from torch import Tensor, nn


def images(*shape: int) -> Callable[[], Call]:
    return lambda: ((torch.randn(shape),), {})


def vision(name: str, *shape: int, **options: Any) -> Case:
    import torchvision

    if "weights_backbone" in inspect.signature(torchvision.models.get_model_builder(name)).parameters:
        options["weights_backbone"] = None  # the default downloads them
    return torchvision.models.get_model(name, num_classes=10, **options), images(*(shape or (2, 3, 64, 64)))


def timm_model(name: str, **options: Any) -> Case:
    import timm

    model = timm.create_model(name, num_classes=10, **options)
    return model, images(2, *(model.pretrained_cfg["input_size"] if not options else (3, 64, 64)))


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (8, 16, 32)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self.block, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(self.block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def block(before: int, after: int) -> nn.Module:
        first, second = (nn.Conv2d(width, after, 3, padding=1, bias=False) for width in (before, after))
        return nn.Sequential(first, nn.BatchNorm2d(after), nn.ReLU(True), second, nn.BatchNorm2d(after), nn.ReLU(True))

    def forward(self, x: Tensor) -> Any:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(F.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class RecurrentLanguageModel(nn.Module):
    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.lstm(self.embed(tokens[:, :-1]))[0]).transpose(1, 2), tokens[:, 1:])


def encoder() -> Case:
    layer = nn.TransformerEncoderLayer(48, 6, 96, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 2), images(2, 12, 48)


def detector(kind: str, **options: Any) -> Case:
    from torchvision.models import detection

    def draw() -> Call:
        corners = [torch.rand(count, 2) * 20 for count in (2, 3)]
        targets = [{"boxes": torch.cat([c, c + 35], 1), "labels": torch.ones(len(c)).long()} for c in corners]
        return (list(torch.rand(2, 3, 64, 64)), targets), {}

    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5)
    return getattr(detection, kind)(backbone, 3, min_size=64, max_size=64, **options), draw


MODELS: dict[str, Callable[[], Case]] = {
    "alexnet": partial(vision, "alexnet"),
    "vgg16": partial(vision, "vgg16", 2, 3, 32, 32),
    "inception_v3": partial(vision, "inception_v3", 2, 3, 299, 299, init_weights=False),
    "googlenet": partial(vision, "googlenet", init_weights=False),
    "resnet50": partial(vision, "resnet50"),
    "densenet121": partial(vision, "densenet121"),
    "mobilenet_v3": partial(vision, "mobilenet_v3_large"),
    "efficientnet_b0": partial(vision, "efficientnet_b0"),
    "convnext_tiny": partial(vision, "convnext_tiny"),
    "shufflenet_v2": partial(vision, "shufflenet_v2_x1_0"),
    "vit_b_16": partial(vision, "vit_b_16", image_size=64),
    "swin_t": partial(vision, "swin_t"),
    "fcn": partial(vision, "fcn_resnet50", 2, 3, 33, 40, aux_loss=True),
    "deeplab_v3": partial(vision, "deeplabv3_resnet50", 3, 3, 33, 40, aux_loss=True),
    "r3d_18": partial(vision, "r3d_18", 2, 3, 8, 32, 32),
    "unet": lambda: (UNet(), images(1, 3, 40, 24)),
    "lstm": lambda: (RecurrentLanguageModel(), lambda: ((torch.randint(VOCABULARY, (4, 9)),), {})),
    "transformer_encoder": encoder,
    "timm_convnext": partial(timm_model, "convnext_atto", drop_path_rate=0.1),
    "timm_efficientnet": partial(timm_model, "efficientnet_b0", drop_path_rate=0.1),
    "timm_vit": partial(timm_model, "vit_tiny_patch16_224", drop_path_rate=0.1, img_size=64, depth=2),
    "timm_eva": partial(timm_model, "eva02_tiny_patch14_224", img_size=64, patch_size=16, depth=2),
    # Faster R-CNN takes every candidate here, so that its random sample of them cannot tell two runs apart.
    "faster_rcnn": partial(
        detector, "FasterRCNN", rpn_batch_size_per_image=4096, rpn_post_nms_top_n_train=16, box_positive_fraction=0.5
    ),
    "retinanet": partial(detector, "RetinaNet"),
    **LIBRARIES,
}


def build(name: str) -> Case:
    source, _, rest = name.rpartition(":")
    torch.manual_seed(0)
    model, draw = {"timm": timm_model, "torchvision": vision}[source](rest) if source else MODELS[name]()
    return model.train(), draw
