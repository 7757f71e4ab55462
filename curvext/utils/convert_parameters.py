"""From a flat vector to tensors shaped like parameters."""

from collections.abc import Iterable

from torch import Tensor

__all__ = ["vector_to_parameter_list"]


def vector_to_parameter_list(vec: Tensor, parameters: Iterable[Tensor]) -> list[Tensor]:
    """Undo `torch.nn.utils.parameters_to_vector`, without writing to the parameters.

    Args:
        vec: A vector `[D]`, where D is the number of entries in all of `parameters`.
        parameters: The tensors whose shapes to take.

    Returns:
        Detached views of `vec`, one for each parameter, of its shape.
    """
    if not isinstance(vec, Tensor):
        raise TypeError(f"vec must be a tensor, not {type(vec).__name__}. Convert it with torch.as_tensor.")
    shapes = [parameter.shape for parameter in parameters]
    sizes = [shape.numel() for shape in shapes]
    if vec.numel() != sum(sizes):
        raise ValueError(
            f"vec has {vec.numel()} entries, but the parameters have {sum(sizes)}. "
            "Pass the parameters that the vector was made for; frozen ones are often left out."
        )
    return [part.view(shape) for part, shape in zip(vec.detach().flatten().split(sizes), shapes)]
