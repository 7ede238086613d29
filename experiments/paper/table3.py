"""Table 3: I-FGSM, PGD, ODI and MT-PGD, alone and with ADI and OSD."""

from experiments.paper.common import binary

BINARY = binary("table3")

if __name__ == "__main__":
    BINARY.launch()
