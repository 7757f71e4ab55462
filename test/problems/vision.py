"""Blocks from image models."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from test.problems.base import N, Net, has_second_derivative, headed, parameter, problem, regress


@problem
def squeeze_and_excite():
    def body(m, x):
        x = m.conv(x)
        return x * m.excite(F.relu(m.squeeze(x.mean((2, 3))))).sigmoid()[..., None, None]

    parts = {"conv": nn.Conv2d(2, N, 2), "squeeze": nn.Linear(N, 3), "excite": nn.Linear(3, N)}
    return headed(body, torch.randn(N, 2, 3, 2), parts=parts)


@problem
def unet_with_interpolation():
    def body(m, x):
        skip = m.down(x).tanh()
        low = m.middle(F.max_pool2d(skip, 2))
        up = F.interpolate(low, scale_factor=2, mode="bilinear") + F.interpolate(low, size=(4, 2))
        return m.out(torch.cat([skip, up], 1))

    model = Net(body, down=nn.Conv2d(1, 2, 3, padding=1), middle=nn.Conv2d(2, 2, 1), out=nn.Conv2d(4, 1, 2))
    return regress(model, torch.randn(N, 1, 4, 2))


@problem
def film_conditioning():
    def body(m, x, label):
        scale, shift = m.film(m.embed(label))[..., None].chunk(2, 1)
        return F.group_norm(m.conv(x), 1) * (1 + scale) + shift

    parts = {"conv": nn.Conv1d(2, 2, 2), "embed": nn.Embedding(3, 2), "film": nn.Linear(2, 4)}
    return headed(body, torch.randn(N, 2, 4), torch.randint(3, (N,)), parts=parts)


@problem
def convnext_block_with_stochastic_depth():
    def body(m, x):
        y = m.scale * m.project(F.gelu(m.norm(m.depthwise(x).permute(0, 2, 3, 1))))
        return x + y.permute(0, 3, 1, 2) * x.new_tensor([2, 0, 2, 2]).view(-1, 1, 1, 1)

    depthwise = nn.Conv2d(3, 3, 3, padding=1, groups=3)
    parts = {"depthwise": depthwise, "norm": nn.LayerNorm(3), "project": nn.Linear(3, 3), "scale": parameter(3)}
    return headed(body, torch.randn(N, 3, 2, 2), parts=parts)


@problem
def shuffled_channels_and_pixels():
    def body(m, x):
        return m.b(F.pixel_shuffle(F.channel_shuffle(m.a(x).tanh(), 2), 2).flip(3).roll(1, 2))

    return headed(body, torch.randn(N, 2, 2, 2), parts={"a": nn.Conv2d(2, 4, 1), "b": nn.Conv2d(1, 1, 3)})


@problem
def patches_by_unfold():
    def body(m, x):
        return F.fold(m.b(F.unfold(m.a(x), 2).mT).mT, (3, 3), 2)

    return headed(body, torch.randn(N, 2, 3, 3), parts={"a": nn.Conv2d(2, 1, 1), "b": nn.Linear(4, 4)})


@problem
def kernel_modulated_for_each_sample():
    def body(m, x, style):
        kernels = (m.kernel * m.style(style)[:, None, :, None]).flatten(0, 1)
        return F.conv1d(m.a(x).flatten(0, 1)[None], kernels, groups=len(x)).view(len(x), -1)

    parts = {"a": nn.Conv1d(2, 2, 1), "kernel": parameter(3, 2, 2), "style": nn.Linear(2, 2)}
    return headed(body, torch.randn(N, 2, 3), torch.randn(N, 2), parts=parts)


@problem
def standardized_kernel():
    def body(m, x):
        kernel = F.batch_norm(m.kernel.view(1, 3, -1), None, None, training=True).view_as(m.kernel)
        return F.conv1d(x, kernel)

    return headed(body, torch.randn(N, 2, 3), parts={"kernel": parameter(3, 2, 2)})


@problem
def spatial_transformer():
    def body(m, x):
        grid = F.affine_grid(m.locate(x.flatten(1)).view(-1, 2, 3), [len(x), 1, 2, 2], align_corners=False)
        return F.grid_sample(m.a(x), grid, align_corners=False)

    is_smooth = has_second_derivative(partial(F.grid_sample, align_corners=False), (1, 1, 2, 2), (1, 2, 2, 2))
    x, parts = torch.randn(N, 1, 2, 2), {"locate": nn.Linear(4, 6), "a": nn.Conv2d(1, 1, 1)}
    return headed(body, x, parts=parts, twice_differentiable=is_smooth)


@problem
def max_unpooling_and_response_norm():
    def body(m, x):
        pooled, places = F.max_pool2d(F.local_response_norm(m.a(x), 2, alpha=1.0), 2, return_indices=True)
        return F.max_unpool2d(m.b(pooled), places, 2)

    return headed(body, torch.randn(N, 1, 2, 2), parts={"a": nn.Conv2d(1, 2, 1), "b": nn.Conv2d(2, 2, 1)})
