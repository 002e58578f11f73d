"""All pairs of deflated smoothers in one pass over tiles, with an estimate of each one's error."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ukpjax._compare.comparisons import Comparison
from ukpjax._compare.precision import Table
from ukpjax._compare.representations import row_weights
from ukpjax._compare.resolution import Health, Shape
from ukpjax._compare.routes import Route
from ukpjax._compare.tolerance.ranks import halved
from ukpjax._linalg.batching import batch_map, count_of, each_pair, member, replicated, stacked
from ukpjax._linalg.products import across_rows, diagonal, matmul
from ukpjax._linalg.programs import compiled, constant
from ukpjax._linalg.separation import squared_separation
from ukpjax._linalg.threads import in_shares, on_threads, one_thread
from ukpjax._linalg.tiles import Band, Sums, Tiling
from ukpjax.kernels._gram import Gram
from ukpjax.solvers.deflated import PROBES, Deflated, Deflation, Split, probes
from ukpjax.solvers.smoothers import Moments

_STANDARD_ERRORS = 4


class _Group(NamedTuple):
    """Representations of one width and rank, decomposed, on a leading axis."""

    split: Split  # Its Gram holds no kernel, which all share.
    smoothed: Float[Array, "M n L probes"]  # H z
    health: Health
    outline: Any  # For relative distances: the diagonal of each H, and roughly its mean entry.


def tiled_table(
    whole: Comparison, m: int | None, ranks: np.ndarray, tilings: list[Tiling], bar: Any, lean: bool
) -> tuple[Table, Float[Array, "m k L"]]:
    """The table, and how far each of its squares may be off.

    `ranks` is (representations, L). With `lean`, tiles use only the leading part of each rank.
    The first tiling is for decomposing, and the others share the comparing, one to a thread.
    """
    members: dict[tuple[int, int], list[int]] = {}
    for i, x in enumerate(whole.rows):
        members.setdefault((x.shape[1], ranks[i].max()), []).append(i)
    tops = [ranks[some].max(axis=0).tolist() for some in members.values()]
    levels = tuple(tuple(halved(rank) if lean else rank for rank in top) for top in tops)
    order = tuple(np.argsort(np.concatenate(list(members.values()))).tolist())
    groups: list[_Group] = []
    with one_thread():  # After each small solve, spinning threads would halve the products' speed.
        for some, top, level in zip(members.values(), tops, levels, strict=True):
            bar.update(sum(map(count_of, jax.block_until_ready(groups[-1:]))))
            grams, shapes = _scaled(whole.among(some), whole.dtype)  # Runs as the next compiles.
            solver = Deflated(max(top), tilings[0], masked=whole.mask is not None)
            route = dataclasses.replace(whole.route, solver=solver)
            decomposed = partial(_decomposed, route, grams, shapes, level, whole.relative)
            group = in_shares(decomposed, list(np.arange(len(some), dtype="u4")), len(tilings) - 1)
            groups.append(group._replace(split=group.split._replace(gram=grams)))
        settings = whole.route, groups, levels, order, m
        sums = on_threads(partial(_swept, *settings), tilings[1:])
        bar.update(len(some))
        out = jax.block_until_ready(_compared(*settings, sums, tilings[0].mesh))
    bar.update(len(order))
    return out


def _over_grid(
    function: Any, route: Route, split: Split, level: tuple[int, ...], *grids: Any
) -> Any:
    """`function(smoother, *items)` at each λ, with G cut to that λ's rank."""
    lam, parts, start = route.grid(split.leading.dtype), [], 0

    def at(cut: Split, lam: Array, *items: Any) -> Any:
        return function(Deflation(lam, cut, Tiling()), *items)

    for rank, run in itertools.groupby(level):
        part = slice(start, start := start + len(list(run)))
        parts.append(jax.vmap(partial(at, split.truncated(rank)))(*member((lam, *grids), part)))
    return jax.tree.map(lambda *x: jnp.concatenate(x), *parts)


@partial(compiled, hurried=True)
def _scaled(part: Comparison, dtype: Any) -> tuple[Gram, Shape]:
    weights, rows = row_weights(part.mask, len(part.rows[0]), dtype), stacked(part.rows)

    def one(x: Array) -> tuple[Gram, Shape]:
        gram, shape = part.route.shaped(x, weights)
        return dataclasses.replace(gram, kernel=None), shape  # type: ignore[arg-type]

    return batch_map(one, rows, entries=rows[0].size)


@partial(compiled, hurried=True)
def _decomposed(
    route: Any, grams: Gram, shapes: Shape, level: Any, relative: bool, share: list[Array]
) -> _Group:
    """A `share` of the group, without its `grams`, which a program would copy to return."""

    def one(route: Route, stacks: tuple[Gram, Shape], index: Array) -> _Group:
        gram, shape = member(stacks, index)
        sketch = route.solver.read(dataclasses.replace(gram, kernel=route.kernel))
        split = route.solver.decompose(sketch).truncated(max(level))

        def measured(h: Deflation) -> tuple[Array, Health]:
            return h.given(probes(gram), sketch.probed), route.at((h.split, shape), h.ridge)[1]

        smoothed, health = constant(_over_grid(measured, route, split, level))
        outline = _over_grid(_outline, route, split, level) if relative else None
        return _Group(split._replace(gram=None), smoothed.swapaxes(0, 1), health, outline)

    def each(route: Route, stacks: tuple[Gram, Shape], share: Array) -> _Group:
        _, n, width = grams.x.shape
        return batch_map(partial(one, route, stacks), share, entries=n * (max(level) + width))

    return replicated(each, route.solver.tiling.mesh, route, (grams, shapes), jnp.stack(share))


def _outline(h: Deflation) -> tuple[Float[Array, " n"], Float[Array, ""]]:
    gram, leading, moments, _ = h.split
    assert gram.roots is not None
    mean = leading.sum(axis=0) / jnp.count_nonzero(gram.roots).astype(leading.dtype)
    return h.diagonal(), constant((jnp.square(mean) / (diagonal(moments) + h.ridge)).sum())


def _in_order(order: Any, parts: list[Any]) -> Any:
    def joined(*x: Array) -> Array:
        whole = jnp.concatenate(x)
        return whole if list(order) == sorted(order) else jnp.take(whole, np.array(order), 0)

    return jax.tree.map(joined, *parts)


def _between(function: Any, x: Any, m: int | None) -> Array:
    sides = (x, None) if m is None else (member(x, slice(m)), member(x, slice(m, None)))
    return function(*sides)


@partial(compiled, hurried=True)
def _swept(
    route: Route, groups: list[_Group], levels: Any, order: Any, m: int | None, tiling: Tiling
) -> Any:
    """The squares, the sums for relative distances, and each group's `S (z − H z)`."""

    def sweep(route: Route, groups: list[_Group], tiling: Tiling) -> Any:
        first = member(groups[0].split.gram, 0)
        signs, keep = probes(first), jnp.sign(first.roots)
        outline = _in_order(order, [group.outline for group in groups])

        def visit(i: Band, j: Band) -> Sums:
            found = []
            for group, level in zip(groups, levels, strict=True):
                tile = partial(_tile, route, group, level, signs, i, j)
                found.append(batch_map(tile, np.arange(count_of(group), dtype=np.uint32)))
            tiles = _in_order(order, [part[0] for part in found])

            def at(index: Array) -> Array:
                return _between(squared_separation, tiles[:, index if tiles.shape[1] > 1 else 0], m)

            squares = batch_map(at, np.arange(tiles.shape[1], dtype=np.uint32))
            sums = None
            if outline is not None:  # About the mean, squares do not cancel.
                kept = (i.only(i.of(keep))[:, None] * j.only(j.of(keep))[None, :]).ravel()
                apart = tiles - outline[1][..., None] * kept[None, None]
                sums = apart.sum(axis=-1), jnp.square(apart).sum(axis=-1)
            rows, columns = ([part[side].swapaxes(0, 1) for part in found] for side in (1, 2))
            return Sums((squares, sums), rows, columns)

        return tiling.fold(visit, len(first))

    return replicated(sweep, tiling.mesh, route, groups, tiling)


@partial(compiled, hurried=True)
def _compared(
    route: Route, groups: list[_Group], levels: Any, order: Any, m: Any, parts: Any, mesh: Any
) -> tuple[Table, Array]:
    def compare(route: Route, groups: list[_Group], parts: Any) -> tuple[Table, Array]:
        (squares, sums), products = jax.tree.map(lambda *x: sum(x), *parts)
        fixed = constant((route, groups, products))
        missed = [
            batch_map(partial(_missed, fixed[0], level), group, product.swapaxes(0, 1))
            for group, product, level in zip(*fixed[1:], levels, strict=True)
        ]
        seen = _in_order(order, [group.smoothed for group in fixed[1]]), _in_order(order, missed)
        health, outline = _in_order(order, [(group.health, group.outline) for group in groups])
        squares, error = jnp.moveaxis(squares, 0, -1), _between(_error, seen, m)
        if outline is None:
            return Table(squares, health), error
        keep = jnp.sign(member(groups[0].split.gram, 0).roots)
        moments = jax.vmap(jax.vmap(partial(Moments.about, keep)))(*outline, *sums)
        table = Table(squares, health._replace(moments=moments))
        # The scale's error is about that of each ‖H‖², and counts in proportion.
        own = _error(seen, jax.tree.map(lambda x: jnp.zeros_like(x[:1]), seen))[:, 0]
        own = own[: len(error), None] + own[None, -error.shape[1] :]
        share = constant(squares / jnp.maximum(table.unrelated(), jnp.finfo(own.dtype).tiny))
        return table, error + share * own

    return replicated(compare, mesh, route, groups, parts)


def _tile(
    route: Route, group: _Group, level: Any, signs: Array, i: Band, j: Band, index: Array
) -> tuple[Array, Array, Array]:
    """One representation's tile of H at each λ; and what its tile of S adds to `S (z − H z)`."""
    split = group.split
    s = dataclasses.replace(split.gram, kernel=route.kernel).tile(i, j, index)
    rows, columns = (band.only(band.of(split.leading, index)) for band in (i, j))
    small = Split(split.gram, rows, split.moments[index], split.tail[index])

    def block(h: Deflation) -> Array:
        return h.block(s, h.split.leading, columns[:, : len(h.split.moments)]).ravel()

    u, v = (
        (b.of(signs)[:, None] - b.of(group.smoothed, index)).reshape(len(s), -1) for b in (i, j)
    )
    fixed = lax.stop_gradient(s)
    return _over_grid(block, route, small, level), matmul(fixed, v), across_rows(u, fixed).T


def _missed(route: Route, level: Any, group: _Group, product: Array) -> Float[Array, "n L probes"]:
    grids = (x.swapaxes(0, 1) for x in (group.smoothed, product.reshape(group.smoothed.shape)))
    return _over_grid(Deflation.missed, route, group.split, level, *grids).swapaxes(0, 1)


def _error(left: tuple[Array, Array], right: tuple[Array, Array] | None) -> Float[Array, "m k L"]:
    """If `D = H_a − H_b` lacks Δ, the error is the mean of `‖(D + Δ) z‖² − ‖D z‖²`."""

    def of_pair(a: tuple[Array, Array], b: tuple[Array, Array]) -> Array:
        gap, lack = a[0] - b[0], a[1] - b[1]
        changes = (lack * (2 * gap + lack)).sum(axis=0)
        spread = changes.std(axis=-1, ddof=1) / PROBES**0.5
        return jnp.abs(changes.mean(axis=-1)) + _STANDARD_ERRORS * spread

    return each_pair(of_pair, left, right)


def in_halves(block: Callable[..., tuple[Table, Array]], count: int, m: int | None) -> Any:
    """A table and its errors, joined from `block(rows, columns)`; or `block(rows)` within a set."""
    if m is None:
        first, second = np.array_split(np.arange(count), 2)
        parts = [block(first), block(first, second), block(second)]
        a, b, c = (jnp.stack([table.squares, error]) for table, error in parts)
        rows = [jnp.concatenate(row, 2) for row in ([a, b], [b.swapaxes(1, 2), c])]
        joined = jnp.concatenate(rows, 1)
        return Table(joined[0], parts[1][0].health), joined[1]
    sides, axis = [np.arange(m), np.arange(m, count)], int(count > 2 * m)
    halves = [[*sides[:axis], half, *sides[axis + 1 :]] for half in np.array_split(sides[axis], 2)]
    tables, errors = zip(*(block(*half) for half in halves), strict=True)
    places = np.unique(np.concatenate([*halves[0], *halves[1]]), return_index=True)[1]
    health = jax.tree.map(lambda *x: jnp.concatenate(x)[places], *(t.health for t in tables))
    squares = jnp.concatenate([table.squares for table in tables], axis)
    return Table(squares, health), jnp.concatenate(errors, axis)
