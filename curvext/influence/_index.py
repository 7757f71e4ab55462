"""A stored index of projected gradients, which answers queries without another pass over the training set."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, Self

from torch import Tensor, nn
from tqdm.auto import tqdm

from curvext._engine import (
    EmptyData,
    Group,
    LossReduction,
    evaluation_mode,
    feed_data,
    gather,
    positive_integer,
    trainable,
)
from curvext.extensions import ProjectedGrad
from curvext.influence._batches import Batches, LossFunction, for_queries, read
from curvext.influence._checksums import batch_checksum, state_checksum, state_of, state_stamp
from curvext.influence._folder import Folder, Manifest
from curvext.influence._projections import Projections
from curvext.influence._scores import scores
from curvext.influence._search import best_rows, through_inverse, with_rows
from curvext.influence._shards import ShardWriter
from curvext.kronecker._inverse import Damping, checked_damping


class Index:
    """The rows `ProjectedGrad(dim, seed)` of training samples' gradients, in a folder. Use `create` or `open`.

    As in `scores`, a gradient is that of the summed loss in evaluation mode. So the index does not depend on how the
    samples are cut into batches, calls or ranks. The model's mode, `.grad` and buffers stay as they are.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        model: nn.Module,
        loss_fn: LossFunction,
        reduction: LossReduction,
        allow_coupling: bool,
        group: Group,
    ) -> None:
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of (output, targets), not a {type(loss_fn).__name__}.")
        data = read(model, loss_fn, (), reduction=reduction, group=group)
        self._folder, self._model, self._group, self._device = Folder(path), data.model, data.group, data.device
        self._loss_fn, self._reduction, self._allow_coupling = loss_fn, reduction, allow_coupling
        self._mesh_group = (
            data.group if data.placement.is_sharded else None
        )  # Ranks that can only use the model together.
        self._recognised: tuple[str, str] | None = None  # The model's checksum, and its stamp when that was taken.

    @classmethod
    def create(
        cls,
        path: str | os.PathLike,
        model: nn.Module,
        loss_fn: LossFunction,
        dim: int = 256,
        *,
        params: Iterable[Tensor] | None = None,
        seed: int = 0,
        reduction: LossReduction = None,
        allow_coupling: bool = False,
        group: Group = None,
    ) -> Self:
        """Start an empty index.

        Args:
            path: A folder that holds no index yet. It is made if need be.
            model: Extended or not. Its weights must stay as they are.
            loss_fn: As for `accumulate`.
            dim: The most numbers that a row keeps for each parameter.
            params: The parameters that count. By default all that are trainable.
            seed: Chooses the projection.
            reduction: As for `accumulate`.
            allow_coupling: As for `extract`.
            group: A process group whose ranks all see `path`, and make the same calls of `create`, `open` and `add`.
        """
        index, projection = cls(path, model, loss_fn, reduction, allow_coupling, group), ProjectedGrad(dim, seed)
        state = state_of(index._model)
        places = {id(tensor): place for place, tensor in enumerate(state)}
        parameters = [(name, places[id(p)]) for name, p in trainable(index._model, params).items()]
        manifest = Manifest(projection.dim, projection.seed, index._checksum(state), parameters)
        index._on_first_rank(lambda: index._folder.create(manifest))
        return index

    @classmethod
    def open(
        cls,
        path: str | os.PathLike,
        model: nn.Module,
        loss_fn: LossFunction,
        *,
        verify: bool = True,
        reduction: LossReduction = None,
        allow_coupling: bool = False,
        group: Group = None,
    ) -> Self:
        """Open an index, with the arguments of `create`.

        The model is recognised by the values of its `state_dict`. It may be wrapped, frozen or on another device.
        `verify` reads all files once, to compare their checksums.

        Raises:
            ValueError: If the model has other weights, or the index is damaged or of a later release.
        """
        index = cls(path, model, loss_fn, reduction, allow_coupling, group)
        manifest = index._folder.manifest()
        index._parameters(manifest)
        if verify:
            index._on_first_rank(lambda: index._folder.verify(manifest))
        return index

    def __len__(self) -> int:
        return self._folder.manifest().rows

    def __repr__(self) -> str:
        return f"Index({str(self._folder.path)!r})"

    def add(self, train: Iterable[Any], *, progress: bool = False) -> range:
        """Append a row for each sample, and return their ids, which count on from `len(index)`.

        The rows count once all are written, so a call that fails or is killed leaves the index as it was. To resume,
        call it again with the same batches: those whose rows were saved are not computed again.

        Args:
            train: Batches, as for `accumulate`, read once. With `group`, this rank's shard; ids go in rank order.
            progress: Whether to show a progress bar.
        """
        batches = Batches(train, "train")
        with ExitStack() as held:
            self._on_first_rank(lambda: held.enter_context(self._folder.lock))
            manifest = self._folder.manifest()
            own = self._write(manifest, tqdm(batches, "Indexing", leave=None, unit=" batches", disable=not progress))
            if not (shards := [shard for each in gather(own, self._group) for shard in each]):
                raise ValueError("`train` is empty, or an iterator that was used up. Pass a list or a DataLoader.")
            self._on_first_rank(lambda: self._commit(manifest, shards))
        return range(manifest.rows, manifest.rows + sum(rows for _, rows in shards))

    def search(
        self,
        queries: Iterable[Any],
        k: int = 10,
        *,
        curvature: bool = True,
        damping: Damping = "auto",
        query_loss_fn: LossFunction | None = None,
        query_reduction: LossReduction = None,
        rerank: Mapping[str, Any] | None = None,
        fetch: Callable[[list[int]], Iterable[Any]] | None = None,
        candidates: int | None = None,
        progress: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Find the rows r with the largest qᵀ(F + damping·I)⁻¹r, for each query's projected gradient q.

        F is the mean of rrᵀ over the index, in diagonal blocks of up to 1,024 columns.

        Args:
            queries: Batches, as for `accumulate`.
            k: How many for each query. A shorter index gives all its rows.
            curvature: If false, rank by qᵀr.
            damping: A number. Or `"auto"`: in each parameter's columns, the mean of F's diagonal there, times a block's
                columns per row, kept between 0.1 and 1. With `rerank` it also goes to `scores`.
            query_loss_fn: As for `scores`.
            query_reduction: As for `scores`.
            rerank: Blocks by name, as `ekfac` gives. Each query's best `candidates` then get their exact `scores`
                with this curvature, and the best k of those are returned.
            fetch: For `rerank`: from a list of ids to batches that hold those samples, in that order.
            candidates: For `rerank`: how many for each query. By default 5k.
            progress: Whether to show progress bars.

        Returns:
            The scores and the ids, each `[Q, k]` on the model's device, best first.
        """
        k, damping = positive_integer("k", k), checked_damping(damping)
        if not isinstance(curvature, bool):
            raise TypeError("Here curvature is True or False. To use the blocks of ekfac, pass them as `rerank`.")
        if (rerank is None) == callable(fetch) or (rerank is None and candidates is not None):
            raise ValueError("To rerank, pass both rerank=ekfac(...) and fetch=lambda ids: batches of those samples.")
        wanted = k if rerank is None else positive_integer("candidates", 5 * k if candidates is None else candidates)
        if wanted < k:
            raise ValueError(f"The best {k} cannot be found among {wanted} candidates. Raise `candidates`.")
        if not len(self):
            raise ValueError(f"The index in {self._folder.path} is empty. Call add() first.")

        asked = list(Batches(queries, "queries"))
        loss_fn, reduction = for_queries(self._loss_fn, self._reduction, query_loss_fn, query_reduction)
        with self._projecting(self._folder.manifest()) as projections:
            data = read(self._model, loss_fn, asked, reduction=reduction, progress=progress)
            feed_data(data, [projections], "Queries", self._allow_coupling)
            rows = _finite(projections.take(), "queries")
            manifest = self._folder.manifest()  # Another process may have added to it while the queries ran.
            if curvature:
                rows = through_inverse(rows, self._fisher(manifest), manifest.rows, damping, projections.widths)
            values, ids = best_rows(rows, self._rows(manifest.shards), wanted)
            if fetch is None:
                return values, ids
            chosen, places = ids.unique(return_inverse=True)
            exact = scores(
                self._model,
                self._loss_fn,
                list(Batches(fetch(chosen.tolist()), "fetch(ids)")),
                asked,
                curvature=rerank,
                damping=damping,
                params=projections.parameters.values(),
                query_loss_fn=loss_fn,
                query_reduction=reduction,
                allow_coupling=self._allow_coupling,
                reduction=self._reduction,
                progress=progress,
            )
        if exact.shape[1] != len(chosen):
            raise ValueError(f"`fetch` gave {exact.shape[1]} samples for {len(chosen)} ids. Return one for each id.")
        values, order = exact.gather(1, places).topk(min(k, ids.shape[1]))
        return values, ids.gather(1, order)

    def _write(self, manifest: Manifest, batches: Iterable[Any]) -> list[tuple[str, int]]:
        """Store this rank's rows, and return their shards."""
        writer = ShardWriter(self._folder, manifest.rows)

        def unsaved(projections: Projections) -> Iterator[Any]:
            for item in batches:
                if not writer.reuse(checksum := batch_checksum(item)):
                    yield item  # The pass comes back for more once it is done with this batch.
                    if (rows := projections.take()) is not None:
                        writer.append(checksum, _finite(rows, "train"))

        with self._projecting(manifest) as projections, suppress(EmptyData):  # Ignored labels give rows of zeros.
            data = read(self._model, self._loss_fn, unsaved(projections), reduction=self._reduction, group=self._group)
            feed_data(data, [projections], "Indexing", self._allow_coupling)
        writer.flush()
        return writer.shards

    def _commit(self, manifest: Manifest, shards: list[tuple[str, int]]) -> None:
        blocks = with_rows(self._fisher(manifest), self._rows(shards), self._device)
        self._folder.commit(replace(manifest, shards=manifest.shards + shards, fisher=self._folder.save_fisher(blocks)))

    def _rows(self, shards: list[tuple[str, int]]) -> Iterator[Tensor]:
        return (self._folder.load(name)["rows"] for name, _ in shards)

    def _fisher(self, manifest: Manifest) -> list[Tensor]:
        blocks = self._folder.load(manifest.fisher) if manifest.fisher else {}
        return [blocks[str(number)] for number in range(len(blocks))]

    @contextmanager
    def _projecting(self, manifest: Manifest) -> Iterator[Projections]:
        """Put the model into evaluation mode, and let the parameters have gradients: a loaded adapter is frozen."""
        parameters = self._parameters(manifest)
        frozen = [parameter for parameter in parameters.values() if not parameter.requires_grad]
        try:
            for parameter in frozen:
                parameter.requires_grad_()
            with evaluation_mode(self._model):
                yield Projections(parameters, manifest.dim, manifest.seed)
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)

    def _parameters(self, manifest: Manifest) -> dict[str, Tensor]:
        """Return the parameters by the names that they were indexed by, if the model is still the indexed one."""
        state = state_of(self._model)
        if self._checksum(state) != manifest.model:
            raise ValueError(
                f"The model's weights or buffers are not those that the index in {self._folder.path} was made with, so "
                "their gradients cannot be compared. Load that checkpoint, or create a new index for this model."
            )
        return {name: state[place] for name, place in manifest.parameters}

    def _checksum(self, state: list[Tensor]) -> str:
        stamp = state_stamp(state)
        if self._recognised is None or any(gather(stamp != self._recognised[1], self._mesh_group)):
            self._recognised = state_checksum(state), stamp
        return self._recognised[0]

    def _on_first_rank(self, work: Callable[[], object]) -> None:
        """Do the work once. The other ranks wait for it, and share its error."""
        error = None
        try:
            if self._group is None or self._group.rank() == 0:
                work()
        except (OSError, ValueError) as raised:
            error = raised
        if (first := gather(error, self._group)[0]) is not None:
            raise first


def _finite(rows: Tensor | None, name: str) -> Tensor:
    if rows is None or not rows.isfinite().all():
        raise ValueError(f"A gradient of `{name}` holds NaN or infinity. Check the loss and that data.")
    return rows
