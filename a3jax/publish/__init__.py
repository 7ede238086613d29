"""What goes into a paper: tables, charts, a run's page and methods, comparisons and the leaderboard."""

from a3jax.publish.charts import write_charts
from a3jax.publish.comparison import Comparison, compare
from a3jax.publish.leaderboard import Board, write_leaderboard
from a3jax.publish.pages import write_report
from a3jax.publish.table_formats import Table
from a3jax.publish.tabulation import table
from a3jax.publish.witnesses import Witnesses, write_witnesses
from a3jax.publish.wording import PaperText, paper_text

__all__ = [
    "Board",
    "Comparison",
    "PaperText",
    "Table",
    "Witnesses",
    "compare",
    "paper_text",
    "table",
    "write_charts",
    "write_leaderboard",
    "write_report",
    "write_witnesses",
]
