"""Figure 2: how breakable images rise in the ranking by loss."""

from experiments.paper.common import binary

BINARY = binary("figure2")

if __name__ == "__main__":
    BINARY.launch()
