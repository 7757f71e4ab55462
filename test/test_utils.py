"""BackPACK's helpers for factors and flat vectors."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from curvext.utils.convert_parameters import vector_to_parameter_list
from curvext.utils.kroneckers import kfacs_to_mat


def test_bad_types():
    with pytest.raises(TypeError, match="must be a tensor"):
        vector_to_parameter_list(np.ones(2), [torch.ones(2)])
    with pytest.raises(TypeError, match="list of factors"):
        kfacs_to_mat(torch.eye(2))


def test_kfacs_to_mat():
    a, b, diagonal = torch.randn(2, 3), torch.randn(4, 2).T, torch.randn(3)
    assert_close(
        kfacs_to_mat([a, b, diagonal]).cpu().numpy(), np.kron(np.kron(a.cpu(), b.cpu()), np.diag(diagonal.cpu()))
    )
    assert_close(kfacs_to_mat([b]), b)


def test_vector_to_parameter_list_gives_views():
    vector = torch.arange(7.0)
    parts = vector_to_parameter_list(vector, iter([torch.empty(2, 3), torch.empty(())]))
    vector += 1
    assert type(parts) is list
    assert [part.tolist() for part in parts] == [[[1, 2, 3], [4, 5, 6]], 7]


def test_bad_values():
    with pytest.raises(ValueError, match="40 entries, but the parameters have 33"):
        vector_to_parameter_list(torch.ones(40), [torch.ones(5, 6), torch.ones(3)])
    with pytest.raises(ValueError, match="one or more factors"):
        kfacs_to_mat([])
    with pytest.raises(ValueError, match="a matrix or a diagonal"):
        kfacs_to_mat([torch.ones(2, 2, 2)])
