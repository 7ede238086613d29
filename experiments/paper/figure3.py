"""Figure 3: robust accuracy against iterations, for AutoAttack, ADI, and ADI with OSD."""

from experiments.paper.common import binary

BINARY = binary("figure3")

if __name__ == "__main__":
    BINARY.launch()
