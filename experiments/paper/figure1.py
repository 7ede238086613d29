"""Figure 1: the bias of the starting directions that succeed."""

from experiments.paper.common import binary

BINARY = binary("figure1")

if __name__ == "__main__":
    BINARY.launch()
