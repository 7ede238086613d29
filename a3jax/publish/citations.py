"""The papers that a methods sentence can cite."""

from typing import NamedTuple


class Citation(NamedTuple):
    key: str
    authors: str  # each as "Surname, Given", with semicolons between
    title: str
    venue: str | None  # None for a preprint
    year: int
    arxiv: str

    @property
    def short(self) -> str:
        surnames = [author.partition(",")[0] for author in self.authors.split("; ")]
        return f"{' and '.join(surnames) if len(surnames) < 3 else surnames[0] + ' et al.'}, {self.year}"

    @property
    def bibtex(self) -> str:
        fields = {
            "author": self.authors.replace("; ", " and "),
            "title": f"{{{self.title}}}",
            "booktitle" if self.venue else "journal": self.venue or f"arXiv preprint arXiv:{self.arxiv}",
            "year": self.year,
            "eprint": self.arxiv,
            "archiveprefix": "arXiv",
        }
        body = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items())
        return f"@{'inproceedings' if self.venue else 'article'}{{{self.key},\n{body}}}"


_CROCE_AND_HEIN = "Croce, Francesco; Hein, Matthias"
# fmt: off
A3 = Citation(
    "liu2022practical", "Liu, Ye; Cheng, Yaya; Gao, Lianli; Liu, Xianglong; Zhang, Qilong; Song, Jingkuan",
    "Practical Evaluation of Adversarial Robustness via Adaptive Auto Attack", "CVPR", 2022, "2203.05154",
)
AUTOATTACK = Citation(
    "croce2020reliable", _CROCE_AND_HEIN,
    "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse Parameter-free Attacks",
    "ICML", 2020, "2003.01690",
)
L1_APGD = Citation(
    "croce2021mind", _CROCE_AND_HEIN,
    "Mind the Box: $l_1$-APGD for Sparse Adversarial Attacks on Image Classifiers",
    "ICML", 2021, "2103.01208",
)
FAB = Citation(
    "croce2020minimally", _CROCE_AND_HEIN,
    "Minimally Distorted Adversarial Examples with a Fast Adaptive Boundary Attack",
    "ICML", 2020, "1907.02044",
)
SQUARE = Citation(
    "andriushchenko2020square",
    "Andriushchenko, Maksym; Croce, Francesco; Flammarion, Nicolas; Hein, Matthias",
    "Square Attack: A Query-efficient Black-box Adversarial Attack via Random Search",
    "ECCV", 2020, "1912.00049",
)
SPARSE_RS = Citation(
    "croce2022sparse",
    "Croce, Francesco; Andriushchenko, Maksym; Singh, Naman D.; Flammarion, Nicolas; Hein, Matthias",
    "Sparse-RS: A Versatile Framework for Query-efficient Sparse Black-box Adversarial Attacks",
    "AAAI", 2022, "2006.12834",
)
PGD = Citation(
    "madry2018towards",
    "Madry, Aleksander; Makelov, Aleksandar; Schmidt, Ludwig; Tsipras, Dimitris; Vladu, Adrian",
    "Towards Deep Learning Models Resistant to Adversarial Attacks", "ICLR", 2018, "1706.06083",
)
FGSM = Citation(
    "goodfellow2015explaining", "Goodfellow, Ian J.; Shlens, Jonathon; Szegedy, Christian",
    "Explaining and Harnessing Adversarial Examples", "ICLR", 2015, "1412.6572",
)
IFGSM = Citation(
    "kurakin2016adversarial", "Kurakin, Alexey; Goodfellow, Ian; Bengio, Samy",
    "Adversarial Examples in the Physical World", None, 2016, "1607.02533",
)
ODI = Citation(
    "tashiro2020diversity", "Tashiro, Yusuke; Song, Yang; Ermon, Stefano",
    "Diversity can be Transferred: Output Diversification for White- and Black-box Attacks",
    "NeurIPS", 2020, "2003.06878",
)
MULTI_TARGETED = Citation(
    "gowal2019alternative",
    "Gowal, Sven; Uesato, Jonathan; Qin, Chongli; Huang, Po-Sen; Mann, Timothy; Kohli, Pushmeet",
    "An Alternative Surrogate Loss for PGD-based Adversarial Testing", None, 2019, "1910.09338",
)
# fmt: on
