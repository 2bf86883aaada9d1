"""The model's parts by name."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

from pymc.gp import cov as stock
from pymc.gp.cov import BaseCovariance
from pymc.gp.mean import Mean

from pmgp.algebra.form import leaves_of
from pmgp.binding.regression import Regression
from pmgp.cov import ByGroup, Term
from pmgp.cov.columns import group_means, inner_kernels, keys_of, naming_kernels, reads_any_column
from pmgp.posterior.quantity import Quantity
from pmgp.structure.structure import Structure


def _joined(joint: str, names: Iterable[Any]) -> str:
    return joint.join(dict.fromkeys(str(name) for name in names if name != ""))


def _given_name(kernel: BaseCovariance) -> str:
    """Return the name that the terms and the named columns in a kernel give it, if any."""
    if isinstance(kernel, Term):
        return kernel.name or _joined(",", kernel.columns or ())
    inner = [_given_name(each) for each in inner_kernels(kernel)]
    if type(kernel) is stock.Prod or isinstance(kernel, ByGroup):
        factors = (x for name in (*inner, *keys_of(kernel)) for x in str(name).split(":"))
        return _joined(":", factors)
    return _joined("+", inner) or _joined("", keys_of(kernel))


def _terms_of(structure: Structure, summands: Container[int]) -> tuple[Term, ...]:
    """Return the summands' terms, the white ones too."""
    every: tuple[Any, ...] = (*structure.form.terms, *structure.whites)
    return tuple(each for each in every if each.summand in summands)


def _description(regression: Regression, summand: int) -> str:
    structure, columns = regression.structure, regression.encoding.columns
    # A group's amplitude is a leaf of its own, but no kernel that the user wrote.
    kinds = [x.name for x in leaves_of(_terms_of(structure, [summand])) if "'s " not in x.name]
    kinds += ["WhiteNoise"] * any(white.summand == summand for white in structure.whites)
    read = _joined(",", (columns[place].name for place in kernel_columns(structure, [summand])))
    return (_joined("×", kinds) or "Constant") + (f"({read})" if read and len(columns) > 1 else "")


def kernel_columns(structure: Structure, summands: Container[int]) -> list[int]:
    """Return the columns that these summands read."""
    return sorted({x for leaf in leaves_of(_terms_of(structure, summands)) for x in leaf.columns})


def columns_of(regression: Regression, quantity: Quantity) -> list[int]:
    """Return the columns that a quantity may depend on."""
    if reads_any_column(quantity.means):
        return list(range(regression.structure.width))
    return sorted(
        {*kernel_columns(regression.structure, quantity.summands), *_read(quantity.means)}
    )


def _read(means: Iterable[Mean]) -> list[int]:
    """Return the columns that these means name."""
    return [x.place if isinstance(x, ByGroup) else x.places[0] for x in naming_kernels(means)]


def named_parts(regression: Regression) -> dict[str, Quantity]:
    """Return every summand, and every mean that is not a constant, under its name.

    Summands that were given one name are one part. Others are called after their kernels.
    """
    structure = regression.structure
    summands: dict[str, set[int]] = {}
    given = [_given_name(each) for each in structure.summands]
    for place, name in enumerate(given):
        if not name and not _terms_of(structure, [place]):
            continue
        if not name:
            name = stem = _description(regression, place)
            for number in range(2, len(given) + 2):
                name = f"{stem} {number}" if name in summands or name in given else name
        summands.setdefault(name, set()).add(place)
    means: dict[str, list[Any]] = {}
    for mean in regression.means:
        if reads_any_column([mean]):
            means.setdefault("mean_func", []).append(mean)
        elif places := _read([mean]):
            name = _joined(":", (regression.encoding.columns[each].name for each in places))
            means.setdefault(name if group_means([mean]) else f"offset({name})", []).append(mean)
    return {
        name: Quantity(frozenset(summands.get(name, ())), tuple(means.get(name, ())))
        for name in (*summands, *means)
    }


def parts_within(regression: Regression, within: Quantity) -> dict[str, Quantity]:
    """Return the named parts that a quantity holds whole."""
    return {
        name: part
        for name, part in named_parts(regression).items()
        if part.summands <= within.summands
        and all(any(mean is each for each in within.means) for mean in part.means)
    }


def only_column(regression: Regression, quantity: Quantity) -> int | None:
    """Return the one column, apart from groups, that a quantity depends on, if there is one."""
    columns = set(columns_of(regression, quantity)) - regression.structure.index_columns()
    return columns.pop() if len(columns) == 1 else None
