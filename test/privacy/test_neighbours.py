"""A step on a batch, with and without one hostile sample: the sum moves by at most `max_norm`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from curvext import UnsupportedError
from test.engine.samples.test_programs import MIXERS, one_of, programs
from test.privacy.support import private, released
from test.support import seeded

pytestmark = [pytest.mark.no_default_device, pytest.mark.filterwarnings("ignore::curvext.SlowPathWarning")]

# None of these passes a gradient from one sample to another.
HIDDEN = {name: lambda h, mix=mix: h + (mix(h) - h).detach() for name, mix in MIXERS.items()}


@settings(seeded, max_examples=20)
@given(programs([3, 4], st.just([0, 1, 2, 3]), st.none()), st.none() | one_of(HIDDEN), st.sampled_from([0, -1]))
def test_random_programs_keep_the_bound_or_are_refused_for_a_cause(program, hidden, place):
    program.tail, program.input_has_gradient = "plain", False
    torch.manual_seed(0)
    problem = program.problem()
    model, inputs = problem.model, [x.clone() for x in problem.inputs]
    model.head.register_forward_pre_hook(lambda _, args: HIDDEN[hidden](*args) if hidden else None)
    inputs[0][place] *= 100
    inputs[3][:, 0] = True
    sums = []
    for rows in (slice(None), slice(-1) if place else slice(1, None)):
        engine, optimizer = private(model, max_norm=0.01)
        try:
            engine.backward((model(*(x[rows] for x in inputs)) - 1).square().sum((1, 2)))
        except UnsupportedError as refusal:
            assert hidden and "no gradient" in str(refusal)
            return
        sums.append(released(model, optimizer))
    assert not hidden and (sums[0] - sums[1]).norm() <= 0.01001


LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
# The family, the task, options of its config, and the number of batches that five records take. Two are equally long.
FAMILIES = [
    ("gpt2", "causal", {}, 1),
    ("mixtral", "causal", {}, 1),
    ("mamba", "causal", {}, 1),
    ("bart", "causal", {}, 1),
    ("t5", "seq2seq", {}, 1),
    ("roberta", "masked", {}, 1),
    ("xlnet", "classes", {}, 1),
    ("fnet", "classes", {}, 4),
    ("phi3", "causal", {"rope_parameters": LONG, "original_max_position_embeddings": 16}, 4),
    ("llama", "causal", {"rope_parameters": DYNAMIC, "max_position_embeddings": 8}, 4),
    ("nllb-moe", "seq2seq", {"encoder_sparse_step": 1, "decoder_sparse_step": 1}, 5),
    ("big_bird", "masked", {"block_size": 2, "num_random_blocks": 1}, 4),
    ("bert", "answers", {}, 5),
]


@pytest.mark.parametrize("number", range(len(FAMILIES)), ids=[family[0] for family in FAMILIES])
def test_families_of_transformers(number):
    pytest.importorskip("transformers")
    from benchmarks.neighbours import build, neighbours

    family, task, options, batches = FAMILIES[number]
    found = neighbours(build(family, task, **options), task, ("left", "right")[number % 2], is_first=number % 4 < 2)
    assert found.holds and found.batches == batches, found


def test_a_frozen_mixtral_with_packed_rows():
    pytest.importorskip("transformers")
    from benchmarks.neighbours import build, neighbours

    model = build("mixtral", "causal").requires_grad_(False)
    model.lm_head.requires_grad_()
    found = neighbours(model, "causal", packing=True)
    assert found.holds and found.batches == 1, found
