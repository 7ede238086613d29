"""Table 2: reversed, uniform and adaptive starting directions."""

from experiments.paper.common import binary

BINARY = binary("table2")

if __name__ == "__main__":
    BINARY.launch()
