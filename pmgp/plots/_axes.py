"""What the plots share. Colours come from the style in use, and Matplotlib loads on first use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from pmgp.data.times import ZONE
from pmgp.diagnostics.report import input_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.typing import ColorType

Array = np.ndarray
# One for each panel, or None for a new figure.
type AxesLike = Axes | Sequence[Axes] | Array | None


def plain(text: object) -> str:
    """Return a user's label so that Matplotlib does not read it as a formula."""
    return str(text).replace("$", r"\$")


def ink() -> ColorType:
    """Return the style's colour for text, which shows on its background."""
    import matplotlib

    return matplotlib.rcParams["text.color"]


def panels(
    ax: AxesLike, count: int, columns: int = 1, height: float = 2.4, **options: Any
) -> Array:
    """Return `count` axes: the user's, or those of a new figure."""
    import matplotlib.pyplot as plt

    if ax is not None:
        axes = np.ravel(np.array(ax, dtype=object))
        if len(axes) != count:
            raise ValueError(f"ax holds {len(axes)} axes, but the plot needs {count}. Pass those.")
        return axes
    rows = -(-count // columns)
    if count > 1:
        options["figsize"] = plt.rcParams["figure.figsize"][0], 0.8 + height * rows
    axes = plt.subplots(rows, columns, squeeze=False, layout="constrained", **options)[1].ravel()
    for spare in range(count, len(axes)):
        axes[spare].remove()
        axes[spare - columns].tick_params(labelbottom=True)
    return axes[:count]


def one_curve[T: (xr.Dataset, xr.DataArray)](name: str, result: T) -> T:
    if "replicate" not in result.dims:
        return result
    if result.sizes["replicate"] > 1:
        raise ValueError(f"{name} has several replicates. Choose one: {name}.isel(replicate=0).")
    return result.squeeze("replicate")


def along(name: str, values: ArrayLike, inputs: list[str], source: str) -> xr.DataArray:
    if not isinstance(values, xr.DataArray) or not set(inputs) <= set(input_names(values)):
        raise TypeError(f"{name} must be a DataArray with the inputs {inputs}, such as {source}.")
    return one_curve(name, values)


def coordinate[T: (str, str | None)](result: xr.Dataset | xr.DataArray, column: T) -> T | str:
    """Return a column's name in a result, which has a prefix if results use its own, as y."""
    known = input_names(result)
    return f"x_{column}" if column not in known and f"x_{column}" in known else column


def varying_inputs(result: xr.Dataset | xr.DataArray) -> list[str]:
    names = input_names(result)
    return [name for name in names if len(set(result[name].to_numpy().tolist())) > 1] or names[:1]


def horizontal(result: xr.Dataset | xr.DataArray, x: str | None, without: Any = None) -> str:
    """Return the name of the input for the horizontal axis."""
    names, x = [name for name in varying_inputs(result) if name != without], coordinate(result, x)
    if x is None and len(names) == 1:
        return names[0]
    if x is None:
        raise ValueError(
            f"The inputs {names} all vary. Pass x= to name the one for the horizontal axis, or use "
            "plot_groups or plot_map."
        )
    if x not in input_names(result):
        raise ValueError(f"x is {x!r}, but the inputs are {input_names(result)}. Pass one of them.")
    return x


def is_labelled(values: Array) -> bool:
    return values.dtype.kind not in "fiumM"


def positions(result: xr.Dataset | xr.DataArray, name: str) -> Array:
    """Return an input as Matplotlib can place it: numbers, dates, days or labels."""
    values = result[name].to_numpy()
    if values.dtype.kind == "m":
        return values / np.timedelta64(1, "D")
    return np.array([plain(each) for each in values]) if is_labelled(values) else values


def in_order[T: (xr.Dataset, xr.DataArray)](result: T, name: str) -> T:
    if is_labelled(result[name].to_numpy()):
        return result
    return result.isel(point=np.argsort(result[name].to_numpy(), kind="stable"))


def label_axis(axis: Axis, result: xr.Dataset | xr.DataArray, name: str) -> None:
    from matplotlib import dates

    kind = result[name].dtype.kind
    zone = result[name].attrs.get(ZONE)
    label = "y" if name == "x_y" else plain(name)
    axis.set_label_text(label + " (days)" * (kind == "m") + (f" ({zone})" if zone else ""))
    if kind == "M":
        tz = pd.Timestamp(0, tz=zone).tz
        # Matplotlib's date ticks take no account of a narrow panel.
        most = int(np.clip(axis.axes.bbox.width / axis.figure.dpi, 5, 11))
        locator = dates.AutoDateLocator(tz, minticks=2, maxticks=most)
        # Two months of days need this many at the longest step.
        locator.maxticks[dates.DAILY] = max(most, 6)
        axis.set_major_locator(locator)
        axis.set_major_formatter(dates.ConciseDateFormatter(locator, tz))


def legend(ax: Axes) -> None:
    ax.legend(fontsize="small", ncols=2)
