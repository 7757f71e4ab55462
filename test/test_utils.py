"""BackPACK's helpers for factors and flat vectors."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from curvext.utils import kroneckers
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
    with pytest.raises(ValueError, match=r"Expected shape \[6\] or \[6, K\], not \[2, 3\]"):
        kroneckers.apply_kfac_mat_prod([torch.eye(2), torch.eye(3)], torch.ones(2, 3))
    with pytest.raises(ValueError, match="2 factors but 1 shifts"):
        kroneckers.inv_kfacs([torch.eye(2), torch.eye(3)], [0.1])


@pytest.mark.parametrize("columns", [(), (5,)])
def test_products_with_rectangular_and_diagonal_factors(columns):
    factors, mat = [torch.randn(2, 3), torch.randn(2), torch.randn(4, 2).T], torch.randn(24, *columns)
    assert_close(kroneckers.kfac_mat_prod(iter(factors))(mat), kfacs_to_mat(factors) @ mat)
    assert_close(kroneckers.two_kfacs_to_mat(*factors[:2]), torch.kron(factors[0], factors[1].diag()))


@pytest.mark.parametrize(("shift", "each"), [(None, (0, 0)), (1, (1, 1)), ([0.5, 2.0], (0.5, 2))])
def test_each_factor_is_inverted_with_its_shift(shift, each):
    matrix, diagonal, mat = torch.randn(3, 20).cov(), torch.rand(2) + 1, torch.randn(6, 2)
    dense = kfacs_to_mat([matrix + each[0] * torch.eye(3), diagonal + each[1]])
    assert_close(dense @ kroneckers.apply_inv_kfac_mat_prod([matrix, diagonal], mat, shift), mat)


def test_a_singular_factor_has_a_finite_inverse():
    assert_close(kroneckers.inv_kfacs([torch.tensor([0.0, 2.0]).diag()]), [torch.tensor([1e8, 0.5]).diag()])


def test_orders():
    vector, matrix = torch.ones(2), torch.eye(2)
    assert kroneckers.is_vector(vector) and kroneckers.is_matrix(matrix) and kroneckers.is_tensor_of_order(2, matrix)
    assert not (kroneckers.is_vector(matrix) or kroneckers.all_tensors_of_order(2, [matrix, vector]))
