"""Recurrent layers and cells."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from test.problems.base import N, Net, Problem, headed, labels, parameter, problem

LENGTHS = [2, 3, 1, 3]


def last_output(layer, **options):
    x = torch.randn(N, 3, 2)
    return headed(lambda m, x: m.rnn(x)[0][:, -1], x, parts={"rnn": layer}, **options)


@problem
def lstm_stacked_and_bidirectional():
    return last_output(nn.LSTM(2, 1, 2, batch_first=True, bidirectional=True))


@problem
def lstm_with_projections():
    return last_output(nn.LSTM(2, 3, batch_first=True, proj_size=2))


@problem
def lstm_in_float32():
    """On a CPU, only this type has a fused kernel."""
    built = last_output(nn.LSTM(2, 2, batch_first=True), tolerance=2e-4)
    built.model.float()
    built.inputs = (built.inputs[0].float(),)
    return built


@problem
def gru_without_bias():
    return last_output(nn.GRU(2, 3, bias=False, batch_first=True))


@problem
def relu_rnn_with_dropout():
    return last_output(nn.RNN(2, 4, 2, nonlinearity="relu", dropout=0.3, batch_first=True))


@problem
def time_major_lstm_with_a_learned_initial_state():
    def body(m, x):
        _, (hidden, cell) = m.rnn(x, (m.hidden.repeat(1, N, 1), m.cell.expand(1, N, 2).contiguous()))
        return hidden[0] + cell[0]

    parts = {"rnn": nn.LSTM(2, 2), "hidden": parameter(1, 1, 2), "cell": parameter(2)}
    return headed(body, torch.randn(N, N, 2), parts=parts, batch_dim=1)


@problem
def packed_sequences():
    def body(m, x):
        return m.rnn(pack_padded_sequence(x, LENGTHS, batch_first=True, enforce_sorted=False))[1][0]

    return headed(body, torch.randn(N, 3, 2), parts={"rnn": nn.GRU(2, 2)})


@problem
def packed_bidirectional_tagger():
    def body(m, ids):
        packed = pack_padded_sequence(m.embed(ids), LENGTHS, batch_first=True, enforce_sorted=False)
        return m.head(pad_packed_sequence(m.rnn(packed)[0], batch_first=True)[0]).mT

    model = Net(body, embed=nn.Embedding(3, 2), rnn=nn.LSTM(2, 1, bidirectional=True), head=nn.Linear(2, 3))
    tags = labels(N, 3).masked_fill(torch.arange(3) >= torch.tensor(LENGTHS)[:, None], -100)
    return Problem(model, (labels(N, 3),), nn.CrossEntropyLoss(), tags)


@problem
def cells_in_a_loop():
    def body(m, x):
        lstm = gru = rnn = None
        for step in x.unbind(1):
            lstm = m.lstm(step, lstm)
            gru = m.gru(lstm[0], gru)
            rnn = m.rnn(gru, rnn)
        return rnn

    parts = {"lstm": nn.LSTMCell(2, 2), "gru": nn.GRUCell(2, 2), "rnn": nn.RNNCell(2, 2)}
    return headed(body, torch.randn(N, 2, 2), parts=parts)


@problem
def decoder_fed_its_own_output():
    def run(p):
        state, steps = p.inputs[0], []
        for _ in range(3):
            steps.append(state := p.model(state))
        return steps, loss(*steps)

    def loss(*steps):
        return sum(map(criterion, steps, targets))

    criterion, targets = nn.MSELoss(), torch.randn(3, N, 2)
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2))
    return Problem(model, (torch.randn(N, 2),), criterion, run=run, loss_of_predictions=loss)
