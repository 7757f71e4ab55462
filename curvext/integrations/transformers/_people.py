"""A data set in which all the items of a person are one sample."""

from collections import defaultdict
from typing import Any


class People:
    """Entry n is the list of the items that have the n-th distinct value in a column."""

    def __init__(self, dataset: Any, column: str) -> None:
        if column not in dataset[0]:
            raise ValueError(f"user_column is {column!r}, but the items of train_dataset have {list(dataset[0])}.")
        has_columns = hasattr(dataset, "column_names")  # Then nothing else needs to be decoded.
        names = dataset[column] if has_columns else (dataset[index][column] for index in range(len(dataset)))
        indices = defaultdict(list)
        for index, name in enumerate(names):
            name = name.item() if hasattr(name, "item") else name  # Tensors that are equal hash differently.
            if name is None or name != name:
                raise ValueError(f"Item {index} has no value in {column!r}, so it belongs to nobody. Give it one.")
            indices[name].append(index)
        self._dataset, self._column, self._indices = dataset, column, list(indices.values())

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, person: int) -> list[dict[str, Any]]:
        items = (self._dataset[index] for index in self._indices[person])
        return [{key: value for key, value in item.items() if key != self._column} for item in items]
