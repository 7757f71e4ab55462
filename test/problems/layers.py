"""Standard layers with their less common options, mostly in plain chains."""

import torch
from torch import nn

from test.problems.base import InputFirst, N, Net, Problem, chain, classify, headed, labels, mlp, problem, regress


@problem
def deep_mlp():
    return chain(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 4), nn.Sigmoid(), x=torch.randn(N, 5))


@problem
def piecewise_linear_mlp():
    return chain(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 4, bias=False), nn.LeakyReLU(0.2), x=torch.randn(N, 5))


@problem
def smooth_activations():
    activations = nn.GELU("tanh"), nn.SiLU(), nn.Softplus(2), nn.Mish(), nn.SELU(), nn.LogSigmoid(), nn.Hardswish()
    return chain(*(layer for act in activations for layer in (nn.Linear(3, 3), act)), x=3 * torch.randn(N, 3))


@problem
def batch_of_one():
    return classify(mlp(), torch.randn(1, 5), n=1)


@problem
def every_size_is_one():
    return regress(nn.Sequential(nn.Linear(1, 1), nn.Tanh(), nn.Linear(1, 1)), torch.randn(1, 1, 1), n=1)


@problem
def linear_over_two_position_axes():
    return regress(mlp(2), torch.randn(N, 2, 3, 5))


@problem
def weight_stored_input_first():
    return chain(InputFirst(5, 4), nn.Tanh(), InputFirst(4, 2), x=torch.randn(N, 3, 5))


@problem
def conv1d_strided_and_dilated():
    return chain(nn.Conv1d(2, 3, 3, 2, 2, dilation=2), nn.ELU(), x=torch.randn(N, 2, 9))


@problem
def conv2d_pooled():
    layers = nn.Conv2d(2, 3, (3, 2), padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(3, 2, 2)
    return chain(*layers, nn.Tanh(), nn.AvgPool2d(2), x=torch.randn(N, 2, 6, 6))


@problem
def overlapping_and_adaptive_pools():
    layers = nn.Conv1d(2, 2, 2), nn.MaxPool1d(3, 2, 1), nn.Conv1d(2, 3, 2), nn.Tanh(), nn.AdaptiveAvgPool1d(2)
    return chain(*layers, x=torch.randn(N, 2, 9))


@problem
def conv3d_globally_pooled():
    layers = nn.Conv3d(2, 2, 2, (1, 2, 1)), nn.Sigmoid(), nn.AdaptiveAvgPool3d(1)
    return chain(*layers, x=torch.randn(N, 2, 3, 4, 3))


@problem
def conv_grouped_and_depthwise():
    layers = nn.Conv2d(4, 6, 2, groups=2), nn.Tanh(), nn.Conv2d(6, 6, 2, groups=6, bias=False)
    return chain(*layers, x=torch.randn(N, 4, 3, 4))


@problem
def conv_padding_modes():
    same = nn.Conv2d(2, 2, (2, 3), padding="same")
    circular = nn.Conv2d(2, 1, 3, padding=1, padding_mode="circular")
    reflect = nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect")
    return chain(same, nn.Tanh(), circular, nn.Tanh(), reflect, x=torch.randn(N, 2, 3, 3))


@problem
def conv_transposed():
    up = nn.ConvTranspose2d(2, 4, 2, 2, padding=1, output_padding=1, groups=2)
    return chain(up, nn.Tanh(), nn.ConvTranspose2d(4, 1, 2), x=torch.randn(N, 2, 2, 2))


@problem
def conv_transposed_with_output_padding_as_long_as_the_stride():
    return chain(nn.ConvTranspose1d(2, 2, 2, padding=1, output_padding=1, dilation=2), x=torch.randn(N, 2, 3))


@problem
def channels_last():
    built = chain(nn.Conv2d(3, 4, 2), nn.GroupNorm(2, 4), nn.Conv2d(4, 2, 1), x=torch.randn(N, 3, 3, 3))
    built.model.to(memory_format=torch.channels_last)
    built.inputs = (built.inputs[0].contiguous(memory_format=torch.channels_last),)
    return built


@problem
def embedding_with_repeats():
    return chain(nn.Embedding(7, 3), nn.Tanh(), x=torch.tensor([[1, 1, 0], [2, 5, 2], [0, 0, 0], [3, 4, 1]]))


@problem
def embedding_with_padding():
    ids = torch.tensor([[1, 1, 0], [2, 5, 2], [0, 0, 0], [3, 4, 1]])
    return chain(nn.Embedding(7, 3, padding_idx=0), nn.Tanh(), x=ids)


@problem
def layer_and_rms_norm():
    layers = nn.Linear(5, 4), nn.LayerNorm((2, 4)), nn.GELU(), nn.Linear(4, 4), nn.RMSNorm(4)
    return chain(*layers, x=torch.randn(N, 2, 5))


@problem
def norms_without_bias_or_scale():
    layers = nn.LayerNorm(5, bias=False), nn.Linear(5, 4), nn.LayerNorm(4, elementwise_affine=False)
    return chain(*layers, x=torch.randn(N, 5))


@problem
def group_and_instance_norm():
    layers = nn.Conv1d(2, 4, 2), nn.GroupNorm(2, 4), nn.SiLU(), nn.InstanceNorm1d(4, affine=True)
    return chain(*layers, x=torch.randn(N, 2, 5))


def with_statistics(norm, *shape):
    norm(2 * torch.randn(8, *shape) + 1)
    return norm.eval()


@problem
def batch_norm_in_eval_mode():
    image, vector = with_statistics(nn.BatchNorm2d(3), 3, 2, 2), with_statistics(nn.BatchNorm1d(12), 12)
    return chain(nn.Conv2d(2, 3, 2), image, nn.Tanh(), nn.Flatten(), vector, x=torch.randn(N, 2, 3, 3))


@problem
def instance_norm_with_running_statistics():
    norm = with_statistics(nn.InstanceNorm1d(3, affine=True, track_running_stats=True), 3, 4)
    return chain(nn.Conv1d(2, 3, 2), norm, nn.Tanh(), x=torch.randn(N, 2, 4))


@problem
def dropout_of_elements_and_channels():
    layers = {"a": nn.Conv1d(2, 4, 2), "channels": nn.Dropout1d(0.3), "elements": nn.Dropout(0.3)}
    return headed(lambda m, x: m.elements(m.channels(m.a(x)).tanh()), torch.randn(N, 2, 4), parts=layers)


@problem
def prelu_shared_and_per_channel():
    return chain(nn.Conv1d(2, 3, 2), nn.PReLU(3), nn.Conv1d(3, 2, 2), nn.PReLU(), x=torch.randn(N, 2, 4))


@problem
def softmax_and_glu_between_layers():
    return chain(nn.Linear(5, 6), nn.GLU(), nn.Linear(3, 4), nn.Softmax(-1), x=torch.randn(N, 2, 5))


@problem
def log_softmax_between_layers():
    return chain(nn.Linear(5, 4), nn.LogSoftmax(1), x=torch.randn(N, 5))


@problem
def bilinear():
    model = Net(
        lambda m, x: m.mix(m.a(x).tanh(), m.b(x)), a=nn.Linear(5, 2), b=nn.Linear(5, 3), mix=nn.Bilinear(2, 3, 3)
    )
    return classify(model, torch.randn(N, 5))


@problem
def embedding_bag():
    model = Net(lambda m, ids: m.b(m.bag(ids).tanh()), bag=nn.EmbeddingBag(6, 2), b=nn.Linear(2, 3))
    return classify(model, torch.randint(6, (N, 3)), twice_differentiable=False)


@problem
def segmentation():
    model = nn.Sequential(nn.Conv2d(2, 4, 2), nn.Tanh(), nn.Conv2d(4, 3, 1))
    return Problem(model, (torch.randn(N, 2, 3, 3),), nn.CrossEntropyLoss(), labels(N, 2, 2))


@problem
def unused_and_discarded_layers():
    def body(m, x):
        m.discarded(x)
        return m.used(x)

    return classify(Net(body, used=mlp(), unused=nn.Linear(2, 2), discarded=nn.Linear(5, 2)), torch.randn(N, 5))


@problem
def partly_frozen():
    built = deep_mlp()
    built.model[0].weight.requires_grad_(False)
    built.model[2].requires_grad_(False)
    built.model[5].bias.requires_grad_(False)
    return built
