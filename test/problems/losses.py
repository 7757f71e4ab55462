"""Losses as modules, as functions and written by hand."""

import torch
import torch.nn.functional as F
from torch import nn

from test.problems.base import N, Net, Problem, labels, mlp, parameter, problem, regress


def scored(criterion, target, outputs=3, **options):
    return Problem(mlp(outputs), (torch.randn(N, 5),), criterion, target, **options)


def distributions(*shape):
    return torch.randn(shape).softmax(1)


@problem
def squared_error_summed():
    return scored(nn.MSELoss(reduction="sum"), torch.randn(N, 3))


@problem
def one_output_squeezed():
    return regress(Net(lambda m, x: m.a(x).squeeze(-1), a=mlp(1)), torch.randn(N, 5))


@problem
def binary_cross_entropy():
    return scored(nn.BCEWithLogitsLoss(), torch.randint(2, (N, 3)).double())


@problem
def binary_soft_targets_with_weights():
    return scored(
        nn.BCEWithLogitsLoss(torch.rand(N, 1), reduction="sum", pos_weight=torch.rand(3) + 1), torch.rand(N, 3)
    )


@problem
def binary_cross_entropy_of_probabilities():
    return Problem(mlp().append(nn.Sigmoid()), (torch.randn(N, 5),), nn.BCELoss(), torch.rand(N, 3))


@problem
def class_weights_smoothing_and_ignored_labels():
    return scored(nn.CrossEntropyLoss(torch.rand(3) + 0.5, label_smoothing=0.1), torch.tensor([0, -100, 2, 1]))


@problem
def soft_labels_with_class_weights():
    return scored(nn.CrossEntropyLoss(torch.rand(3) + 0.5, reduction="sum"), distributions(N, 3))


@problem
def two_classes():
    return scored(F.cross_entropy, torch.tensor([0, 1, 1, 0]), outputs=2)


@problem
def unreduced_loss_weighted_by_hand():
    weights = torch.tensor([0.5, 2.0, 0.0, 1.0])
    return scored(lambda f, y: (F.cross_entropy(f, y, reduction="none") * weights).sum() / 3, labels())


@problem
def mixup_scores_the_logits_twice():
    return scored(lambda f, y: 0.3 * F.cross_entropy(f, y) + 0.7 * F.cross_entropy(f, y.roll(1)), labels())


@problem
def cross_entropy_by_gather():
    return scored(lambda f, y: -f.log_softmax(1).gather(1, y[:, None]).mean(), labels())


@problem
def cross_entropy_by_logsumexp_with_z_loss():
    def loss(f, y):
        return (f.logsumexp(1) - f[torch.arange(N), y] + 0.1 * f.logsumexp(1).square()).mean()

    return scored(loss, labels())


@problem
def log_softmax_inside_the_model():
    def run(p):
        logits = p.model[0](*p.inputs)
        return [logits], p.criterion(p.model[1](logits), p.target)

    model = nn.Sequential(mlp(), nn.LogSoftmax(1))
    return Problem(model, (torch.randn(N, 5),), nn.NLLLoss(), labels(), run)


@problem
def huber_loss():
    return scored(nn.HuberLoss(), torch.randn(N, 3))


@problem
def absolute_error_has_no_curvature():
    return scored(nn.L1Loss(), torch.randn(N, 3))


@problem
def squared_hinge_loss():
    return scored(lambda f, y: F.relu(0.5 - y * f).square().mean(), torch.randn(N, 3).sign())


@problem
def poisson_loss():
    return scored(nn.PoissonNLLLoss(), torch.poisson(2 * torch.ones(N, 3)))


@problem
def distillation_with_hard_labels():
    hard, teacher = labels(), distributions(N, 3)

    def loss(softened, f):
        return 4 * F.kl_div(F.log_softmax(softened, 1), teacher, reduction="batchmean") + F.cross_entropy(f, hard)

    def run(p):
        f = p.model(*p.inputs)
        predictions = [f / 2, f]  # Each is the input of a softmax.
        return predictions, loss(*predictions)

    return scored(None, None, run=run, loss_of_predictions=loss)


@problem
def log_cosh_loss():
    return scored(lambda f, y: (f - y).cosh().log().sum(1).mean(), torch.randn(N, 3))


@problem
def focal_loss_from_probabilities():
    def loss(f, y):
        p = f.softmax(1).gather(1, y[:, None])
        return -((1 - p) ** 2 * p.log()).mean()

    return scored(loss, labels())


@problem
def focal_loss_from_cross_entropy():
    def loss(f, y):
        entropy = F.cross_entropy(f, y, reduction="none")
        return ((1 - (-entropy).exp()) ** 2 * entropy).mean()

    return scored(loss, labels())


@problem
def sigmoid_focal_loss():
    def loss(f, y):
        p = f.sigmoid()
        return (
            F.binary_cross_entropy_with_logits(f, y, reduction="none") * (1 - p * y - (1 - p) * (1 - y)) ** 2
        ).mean()

    return scored(loss, torch.randint(2, (N, 3)).double())


@problem
def dice_loss_per_sample():
    def loss(f, y):
        p = f.sigmoid()
        return (1 - (2 * (p * y).sum(1) + 1) / (p.sum(1) + y.sum(1) + 1)).mean()

    return scored(loss, torch.randint(2, (N, 3)).double())


@problem
def cosine_loss():
    return scored(lambda f, y: 1 - F.cosine_similarity(f, y).mean(), torch.randn(N, 3))


@problem
def cauchy_loss_is_indefinite():
    return scored(lambda f, y: (f - y).square().log1p().mean(), 2 * torch.randn(N, 3))


@problem
def indefinite_loss_over_positions():
    model = nn.Sequential(nn.Embedding(3, 3), nn.Conv1d(2, 2, 2), nn.Tanh(), nn.Linear(2, 1))
    return Problem(model, (labels(N, 2),), lambda f, y: (f - y).square().log1p().mean(), 2 * torch.randn(N, 2, 1))


@problem
def negated_cross_entropy():
    return scored(lambda f, y: -F.cross_entropy(f, y), labels())


@problem
def cross_entropy_with_weights_of_both_signs():
    advantages = torch.tensor([1.0, -0.5, 2.0, -1.0])
    return scored(lambda f, y: (F.cross_entropy(f, y, reduction="none") * advantages).mean(), labels())


@problem
def policy_gradient_with_entropy_bonus():
    advantages = torch.randn(N)

    def loss(f, actions):
        policy = torch.distributions.Categorical(logits=f)
        return -(policy.log_prob(actions) * advantages).mean() - 0.1 * policy.entropy().mean()

    return scored(loss, labels())


@problem
def q_values_of_the_actions_taken():
    actions = labels(N, 1)

    def run(p):
        q = p.model(*p.inputs).gather(1, actions)
        return [q], p.criterion(q, p.target)

    return scored(nn.SmoothL1Loss(), torch.randn(N, 1), run=run)


@problem
def gaussian_head():
    def run(p):
        mean, variance = p.model(*p.inputs)
        return [mean, variance], F.gaussian_nll_loss(mean, p.target, variance)

    def body(m, x):
        mean, raw = m.a(x).chunk(2, 1)
        return mean, F.softplus(raw)

    return Problem(Net(body, a=mlp(4)), (torch.randn(N, 5),), None, torch.randn(N, 2), run)


@problem
def gaussian_head_through_distributions():
    return scored(
        lambda f, y: -torch.distributions.Normal(f[:, :2], f[:, 2:].exp()).log_prob(y).mean(), torch.randn(N, 2), 4
    )


@problem
def mixture_density_head():
    def loss(f, y):
        weights, means = f.chunk(2, 1)
        return -(weights.log_softmax(1) - 0.5 * (means - y) ** 2).logsumexp(1).mean()

    return scored(loss, torch.randn(N, 1), outputs=4)


@problem
def two_heads_two_losses():
    def body(m, x):
        hidden = m.trunk(x).tanh()
        return {"class": m.a(hidden), "box": m.b(hidden)}

    def run(p):
        output, (label, box) = p.model(*p.inputs), p.target
        return list(output.values()), F.cross_entropy(output["class"], label) + 0.3 * F.mse_loss(output["box"], box)

    model = Net(body, trunk=nn.Linear(5, 4), a=nn.Linear(4, 3), b=nn.Linear(4, 2))
    return Problem(model, (torch.randn(N, 5),), None, (labels(), torch.randn(N, 2)), run)


@problem
def variational_autoencoder():
    def body(m, x):
        mean, log_variance = m.encode(x).chunk(2, 1)
        return m.decode(mean + torch.randn_like(mean) * (0.5 * log_variance).exp()), mean, log_variance

    def loss(decoded, mean, log_variance):
        return F.mse_loss(decoded, x, reduction="sum") - 0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum()

    def run(p):
        outputs = p.model(x)
        return list(outputs), loss(*outputs)

    x = torch.randn(N, 5)
    return Problem(Net(body, encode=mlp(4), decode=nn.Linear(2, 5)), (x,), run=run, loss_of_predictions=loss)


@problem
def model_returns_only_its_loss():
    def body(m, x, y):
        m.logits = m.a(x) / m.temperature.exp()
        return F.cross_entropy(m.logits, y)

    def run(p):
        loss = p.model(*p.inputs)
        return [p.model.logits], loss

    return Problem(Net(body, a=mlp(), temperature=parameter()), (torch.randn(N, 5), labels()), run=run)


@problem
def model_returns_logits_and_a_handwritten_loss():
    def body(m, x, y):
        output = m.a(x)
        return output, ((output - y) ** 2).mean()

    def run(p):
        output, loss = p.model(*p.inputs)
        return [output], loss

    return Problem(Net(body, a=mlp()), (torch.randn(N, 5), torch.randn(N, 3)), run=run)


@problem
def summed_log_amplitude():
    return scored(lambda f, _: f.sum(), None, outputs=1)
