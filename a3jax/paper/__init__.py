"""The experiments of the A3 paper (Liu et al., CVPR 2022), for any list of models.

Each takes `Subject`s and returns rows, and its `draw_` function makes the picture from those rows.
"""

from a3jax.paper.comparisons import table1, table2, table3
from a3jax.paper.figures import figure1, figure2, figure3
from a3jax.paper.pictures import (
    draw_figure1,
    draw_figure2,
    draw_figure3,
    draw_table1,
    draw_table2,
    draw_table3,
)
from a3jax.publish.comparison import Difference, paired_difference
from a3jax.subjects import Subject

__all__ = [
    "Difference",
    "Subject",
    "draw_figure1",
    "draw_figure2",
    "draw_figure3",
    "draw_table1",
    "draw_table2",
    "draw_table3",
    "figure1",
    "figure2",
    "figure3",
    "paired_difference",
    "table1",
    "table2",
    "table3",
]
