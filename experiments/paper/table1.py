"""Table 1: PGD, ODI, AutoAttack and A3 on each model, beside the published figures."""

from experiments.paper.common import binary

BINARY = binary("table1")

if __name__ == "__main__":
    BINARY.launch()
