"""Samples that leave the first axis, fold into other axes, or are picked by index."""

import torch
import torch.nn.functional as F
from torch import nn

from test.problems.base import N, Net, Problem, classify, headed, labels, mlp, problem


def two_layers():
    return {"a": nn.Linear(5, 4), "b": nn.Linear(4, 3)}


@problem
def time_major_inside_with_as_many_steps_as_samples():
    return classify(Net(lambda m, x: m.b(m.a(x.transpose(0, 1)).tanh().mean(0)), **two_layers()), torch.randn(N, N, 5))


@problem
def time_major_input():
    return classify(Net(lambda m, x: m.b(m.a(x).tanh().mean(0)), **two_layers()), torch.randn(3, N, 5), batch_dim=1)


@problem
def time_major_predictions_with_all_sizes_equal():
    model = Net(lambda m, x: m.b(m.a(x.transpose(0, 1)).tanh()).flatten(0, 1), a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    return Problem(
        model, (torch.randn(3, 3, 3),), nn.CrossEntropyLoss(), labels(9), n=3, owners=torch.arange(3).repeat(3)
    )


@problem
def classes_on_the_middle_axis_with_all_sizes_equal():
    model = Net(lambda m, x: m.b(m.a(x).tanh().mT).mT, a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    return Problem(model, (torch.randn(3, 3, 3),), nn.CrossEntropyLoss(), labels(3, 3), n=3)


@problem
def tokens_flattened_time_major_before_the_first_layer():
    model = Net(lambda m, ids: m.b(m.a(ids.T.flatten()).tanh()), a=nn.Embedding(5, 4), b=nn.Linear(4, 3))
    ids = torch.randint(5, (N, 3))
    return Problem(model, (ids,), nn.CrossEntropyLoss(), labels(3 * N), owners=torch.arange(N).repeat(3))


@problem
def frames_folded_into_the_batch():
    parts = {"a": nn.Conv1d(2, 2, 3), "norm": nn.GroupNorm(1, 2)}
    return headed(lambda m, x: m.norm(m.a(x.flatten(0, 1))).reshape(N, -1), torch.randn(N, 3, 2, 4), parts=parts)


@problem
def samples_as_columns():
    return classify(Net(lambda m, x: (m.b.weight @ (m.a.weight @ x.T).tanh()).T, **two_layers()), torch.randn(N, 5))


@problem
def mixer_transposes():
    def body(m, x):
        x = x + m.tokens(m.norm(x).mT).mT.tanh()
        return (x + F.gelu(m.channels(x))).mean(1)

    parts = {"norm": nn.LayerNorm(N), "tokens": nn.Linear(N, N), "channels": nn.Linear(N, N)}
    return headed(body, torch.randn(N, N, N), parts=parts)


@problem
def loop_over_samples():
    return classify(Net(lambda m, x: torch.stack([m.a(sample) for sample in x]), a=mlp()), torch.randn(N, 5))


@problem
def loop_over_samples_of_unequal_length():
    def body(m, x):
        return m.b(torch.cat([m.a(x[i, :length]).tanh().mean(0, True) for i, length in enumerate([2, 3, 1, 3])]))

    return classify(Net(body, **two_layers()), torch.randn(N, 3, 5))


@problem
def loop_over_unbatched_images():
    def body(m, x):
        return torch.stack([m.b(image.tanh()) for image in m.a(x)])

    return headed(body, torch.randn(N, 2, 3, 3), parts={"a": nn.Conv2d(2, 2, 1), "b": nn.Conv2d(2, 2, 2)})


@problem
def batch_processed_in_chunks():
    return classify(Net(lambda m, x: torch.cat([m.a(part) for part in x.split(3)]), a=mlp()), torch.randn(N, 5))


@problem
def samples_sorted_and_restored():
    order = torch.tensor([2, 0, 3, 1])
    return classify(Net(lambda m, x: m.b(m.a(x[order]).tanh())[order.argsort()], **two_layers()), torch.randn(N, 5))


@problem
def last_token_pooled_by_index():
    def body(m, x, lengths):
        return m.b(m.a(x).tanh().cumsum(1)[torch.arange(len(x)), lengths - 1])

    return classify(Net(body, **two_layers()), torch.randn(N, N, 5), torch.tensor([2, 4, 1, 3]))


@problem
def masked_mean_pooling():
    def body(m, x, mask):
        return m.b((m.a(x).tanh() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    return classify(
        Net(body, **two_layers()), torch.randn(N, 3, 5), torch.arange(3) < torch.tensor([[2], [3], [1], [3]])
    )


def uneven_mask():
    """Four tokens in all, as many as samples, of which one has none."""
    return torch.tensor([[1, 1, 0], [0, 0, 0], [0, 1, 0], [0, 0, 1]]).bool()


@problem
def logits_picked_by_mask():
    def run(p):
        picked = p.model(*p.inputs)[uneven_mask()]
        return [picked], F.cross_entropy(picked, p.target)

    return Problem(mlp(), (torch.randn(N, 3, 5),), None, labels(), run, owners=uneven_mask().nonzero()[:, 0])


@problem
def head_applied_to_masked_tokens_only():
    model = Net(lambda m, x, mask: m.b(m.a(x).tanh()[mask]), **two_layers())
    inputs = torch.randn(N, 3, 5), uneven_mask()
    return Problem(model, inputs, nn.CrossEntropyLoss(), labels(), owners=uneven_mask().nonzero()[:, 0])


@problem
def logits_shifted_against_the_labels():
    def run(p):
        logits = p.model(*p.inputs)[:, :-1].reshape(-1, 3)
        return [logits], F.cross_entropy(logits, p.inputs[0][:, 1:].flatten())

    return Problem(nn.Sequential(nn.Embedding(3, 5), mlp()), (labels(N, 3),), run=run)


@problem
def samples_routed_to_fixed_experts():
    def body(m, x):
        y = x.new_zeros(len(x), 3)
        for expert, rows in zip(m.experts, ([3, 0, 1, 2], [2, 1])):
            y = y.index_add(0, torch.tensor(rows), expert(x[rows]))
        return y

    return classify(Net(body, experts=nn.ModuleList([mlp(), mlp()])), torch.randn(N, 5))


@problem
def top_k_routing_of_tokens():
    def body(m, x):
        tokens = m.embed(x).flatten(0, 1)
        gates, chosen = m.router(tokens).softmax(1).topk(2)
        y = torch.zeros_like(tokens)
        for number, expert in enumerate(m.experts):
            rows, rank = torch.where(chosen == number)
            y[rows] += gates[rows, rank, None] * expert(tokens[rows]).tanh()
        return y.view(len(x), -1)

    experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))
    parts = {"embed": nn.Linear(2, 3), "router": nn.Linear(3, 3), "experts": experts}
    return headed(body, torch.randn(N, 2, 2), parts=parts)


@problem
def expert_that_gets_no_sample():
    def body(m, x, route):
        y = x.new_zeros(len(x), 3)
        for number, expert in enumerate(m.experts):
            y[route == number] = expert(x[route == number])
        return y

    experts = nn.ModuleList(nn.Linear(5, 3) for _ in range(3))
    return classify(Net(body, experts=experts), torch.randn(N, 5), torch.tensor([2, 0, 2, 2]))


@problem
def two_views_joined_along_the_batch():
    def body(m, left, right):
        first, second = m.a(torch.cat([left, right])).tanh().chunk(2)
        return m.b(first * second)

    return classify(Net(body, **two_layers()), torch.randn(N, 5), torch.randn(N, 5))


@problem
def samples_repeated_for_several_draws():
    def body(m, x):
        hidden = m.a(x).repeat_interleave(2, 0)
        return m.b((hidden + torch.randn_like(hidden)).tanh()).view(len(x), 2, 3).mean(1)

    return classify(Net(body, **two_layers()), torch.randn(N, 5))


@problem
def graphs_with_dense_adjacency():
    def body(m, x, adjacency):
        return m.b(adjacency @ m.a(x).tanh()).amax(1)

    return classify(Net(body, **two_layers()), torch.randn(N, N, 5), torch.rand(N, N, N))


@problem
def inputs_centred_over_the_batch_count_as_data():
    return classify(Net(lambda m, x: m.a(x - x.mean(0)), a=mlp()), torch.randn(N, 5))


@problem
def detached_batch_statistics_count_as_data():
    def body(m, x):
        hidden = m.a(x)
        return m.b((hidden - hidden.mean(0).detach()).tanh())

    return classify(Net(body, **two_layers()), torch.randn(N, 5))
