"""Parameters that are used several times, broadcast, or transformed before use."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from test.problems.base import N, Net, Problem, chain, classify, headed, labels, mlp, parameter, problem, regress


@problem
def layer_called_three_times():
    return headed(lambda m, x: m.a(m.a(m.a(x).tanh()).tanh()), torch.randn(N, 3), parts={"a": nn.Linear(3, 3)})


@problem
def conv_called_at_two_scales():
    def body(m, x):
        return torch.cat([m.a(x).flatten(1), m.a(F.avg_pool1d(x, 2)).flatten(1)], 1)

    return headed(body, torch.randn(N, 2, 6), parts={"a": nn.Conv1d(2, 2, 2)})


@problem
def siamese_calls_of_the_root():
    def run(p):
        left, right = (p.model(x) for x in p.inputs)
        return [left, right], ((left - right).square().sum(1) * p.target).mean()

    return Problem(mlp(2), (torch.randn(N, 5), torch.randn(N, 5)), None, torch.rand(N), run)


@problem
def triplet_loss_on_three_calls():
    def run(p):
        embeddings = [p.model(x) for x in p.inputs]
        return embeddings, p.criterion(*embeddings)

    return Problem(mlp(2), tuple(torch.randn(3, N, 5)), nn.TripletMarginLoss(), run=run)


@problem
def tied_embedding_and_head():
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3, bias=False))
    model[3].weight = model[0].weight
    return classify(model, labels())


@problem
def tied_autoencoder():
    model = Net(lambda m, x: F.linear(m.encode(x).tanh(), m.encode.weight.T), encode=nn.Linear(4, 3))
    return regress(model, torch.randn(N, 4))


@problem
def tied_convolutional_autoencoder():
    model = Net(lambda m, x: F.conv_transpose1d(m.encode(x).tanh(), m.encode.weight), encode=nn.Conv1d(2, 3, 2))
    return regress(model, torch.randn(N, 2, 3))


@problem
def matrix_factorization():
    def body(m, users, items):
        return (m.users(users) * m.items(items)).sum(1) + m.offsets[users] + m.mean

    model = Net(body, users=nn.Embedding(3, 2), items=nn.Embedding(N, 2), offsets=parameter(3), mean=parameter(1))
    return regress(model, labels(), torch.randint(N, (N,)))


@problem
def position_table_as_long_as_the_batch():
    parts = {"a": nn.Linear(5, 2), "position": nn.Embedding(N, 2)}
    return headed(lambda m, x: m.a(x) + m.position(torch.arange(N)), torch.randn(N, N, 5), parts=parts)


@problem
def bare_parameters():
    def body(m, x):
        x = torch.cat([m.token.expand(len(x), 1, 4), m.a(x)], 1) + m.position[:3]
        return m.b((x.tanh() * m.gain).mean(1)) / m.temperature.exp()

    bare = {"token": parameter(1, 1, 4), "position": parameter(5, 4), "gain": parameter(4), "temperature": parameter()}
    return classify(Net(body, a=nn.Linear(5, 4), b=nn.Linear(4, 3), **bare), torch.randn(N, 2, 5))


@problem
def mask_token_written_over_inputs():
    def body(m, x, hidden):
        x = m.a(x)
        x = torch.where(hidden[..., None], m.token, x)
        return torch.cat([m.prompt.repeat(len(x), 1, 1), x], 1)

    parts = {"a": nn.Linear(3, 2), "token": parameter(2), "prompt": parameter(1, 2, 2)}
    return headed(body, torch.randn(N, 3, 3), torch.rand(N, 3) < 0.5, parts=parts)


@problem
def learned_mix_of_layers():
    def body(m, x):
        return sum(weight * layer(x) for weight, layer in zip(m.mix.softmax(0), m.branches))

    branches = nn.ModuleList([nn.Linear(5, 3), nn.Linear(5, 3)])
    return classify(Net(body, mix=parameter(2), branches=branches), torch.randn(N, 5))


@problem
def hypernetwork_shared_by_all_samples():
    def body(m, x):
        return F.linear(x, m.generate(m.code).tanh().view(3, 2))

    return classify(Net(body, code=parameter(2), generate=nn.Linear(2, 6)), torch.randn(N, 2))


@problem
def hypernetwork_for_each_sample():
    def body(m, x):
        return (m.generate(x).view(-1, 3, 2) @ m.a(x).tanh()[..., None]).squeeze(-1)

    return classify(Net(body, generate=nn.Linear(3, 6), a=nn.Linear(3, 2)), torch.randn(N, 3))


@problem
def low_rank_update_merged_into_the_weight():
    model = Net(
        lambda m, x: F.linear(x, m.a.weight + m.up @ m.down),
        a=nn.Linear(5, 3, bias=False),
        up=parameter(3, 2),
        down=parameter(2, 5),
    )
    return classify(model, torch.randn(N, 5))


@problem
def weight_sliced_into_parts():
    def body(m, x):
        gate, value = m.weight.chunk(2)
        return F.linear(x, gate, m.bias[:3]).sigmoid() * F.linear(x, value, m.bias[3:])

    return classify(Net(body, weight=parameter(6, 4), bias=parameter(6)), torch.randn(N, 4))


@problem
def cosine_classifier():
    model = Net(
        lambda m, x: m.scale * F.linear(F.normalize(m.a(x)), F.normalize(m.classes)),
        a=mlp(),
        classes=parameter(3, 3),
        scale=parameter(),
    )
    return classify(model, torch.randn(N, 5))


@problem
def weight_norm():
    conv, linear = (parametrizations.weight_norm(layer) for layer in (nn.Conv1d(2, 2, 2), nn.Linear(3, 2)))
    return chain(conv, nn.Tanh(), linear, x=torch.randn(N, 2, 4))


@problem
def spectral_norm():
    return chain(parametrizations.spectral_norm(nn.Linear(5, 4)).eval(), nn.Tanh(), x=torch.randn(N, 5))


@problem
def orthogonal_weight():
    return chain(parametrizations.orthogonal(nn.Linear(3, 3)), nn.Tanh(), x=torch.randn(N, 3))


@problem
def symmetric_weight():
    symmetric = Net(lambda _, weight: weight.triu() + weight.triu(1).T)
    return chain(parametrize.register_parametrization(nn.Linear(3, 3), "weight", symmetric), x=torch.randn(N, 3))


@problem
def pruning_masks():
    conv, linear = (prune.random_unstructured(layer, "weight", 0.4) for layer in (nn.Conv1d(2, 2, 2), nn.Linear(3, 2)))
    return chain(conv, nn.Tanh(), linear, x=torch.randn(N, 2, 4))


@problem
def linear_subclass_with_its_own_forward():
    class Masked(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight.tril(), 2 * self.bias)

    return chain(Masked(5, 4), nn.Tanh(), x=torch.randn(N, 5))


@problem
def weights_sampled_from_a_posterior():
    def body(m, x):
        return F.linear(x, m.mean + F.softplus(m.spread) * torch.randn_like(m.mean))

    return classify(Net(body, mean=parameter(3, 5), spread=parameter(3, 5)), torch.randn(N, 5))


@problem
def weights_rounded_straight_through():
    def body(m, x):
        return F.linear(x, m.weight + ((4 * m.weight).round() / 4 - m.weight).detach())

    return classify(Net(body, weight=parameter(3, 5)), torch.randn(N, 5))
