"""Small models on the meta device, and ways to plan them, for the tests of the search and of programs."""

from itertools import pairwise

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from layerwise.cost_model.cluster.file import load_cluster
from layerwise.graph.capture import capture
from layerwise.search.options import Options
from layerwise.search.setting import prepare


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        normed = self.norm1(x)
        heads = (f(normed).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def residual_stack():
    """With real weights, in float64."""
    torch.manual_seed(0)
    blocks = (torchvision.models.resnet.BasicBlock(8, 8) for _ in range(8))
    return nn.Sequential(nn.Conv2d(3, 8, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)).double()


def transformer(blocks=2, width=1024, batch=1, tokens=512):
    with torch.device("meta"):
        return nn.Sequential(*(Block(width, 16) for _ in range(blocks))), (torch.empty(batch, tokens, width),)


def mlp(widths, batch):
    layers = [x for a, b in pairwise(widths) for x in (nn.Linear(a, b, bias=False, device="meta"), nn.ReLU())]
    return nn.Sequential(*layers[:-1]), (torch.empty(batch, widths[0], device="meta"),)


def convnet(batch=32, pixels=64, hidden=4096):
    """The convolutions are modules 0 and 2, and the linear layers 6, 8 and 10."""
    with torch.device("meta"):
        features = nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 128, 3, padding=1), nn.ReLU()
        classifier = nn.Linear(2048, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 16)
        model = nn.Sequential(*features, nn.MaxPool2d(pixels // 4), nn.Flatten(), *classifier)
        return model, (torch.empty(batch, 3, pixels, pixels),)


def graph_of(model, args):
    return capture(model, args, {}, torch.device("cpu"))


def setting_for(model, args, cluster, **options):
    machines = load_cluster(cluster)
    return prepare(graph_of(model, args), machines, Options.parse(options, machines.ranks))
