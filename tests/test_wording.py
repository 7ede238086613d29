"""The rows and the methods paragraph that a run gives for a paper."""

import dataclasses
import re
import shutil
import subprocess

import numpy as np
import pytest

from a3jax import Finding, attacks, publish
from a3jax.attacks import baselines
from a3jax.core.goal import Rule
from a3jax.core.images import Images
from a3jax.data import load_npz
from a3jax.evaluation.reports.report import AttackShare
from a3jax.publish import data_sets
from a3jax.publish.attack_names import attack_label, is_thorough, own_attacks
from tests.saved_runs import (
    attacked_by,
    changed,
    linear_run,
    varied,
    with_outcomes,
)


def test_a_custom_norm_is_named_and_leaves_the_attack_unmodified():
    fields = attacked_by("a3") | {"code": "0123abcd"}
    assert (
        r"& my\_norm, $\epsilon = 0.5$ & A3 &"
        in publish.paper_text(varied(norm="my_norm", eps=0.5, radii=[0.5], **fields)).latex_row
    )


@pytest.mark.parametrize(
    ("norm", "in_latex", "sentence"),
    [("L0", r"$\ell_0$, $\epsilon = 3$", "number of pixels"), ("patch", "3 × 3 patch", "one square")],
)
def test_sparse_threats_are_put_in_words(norm, in_latex, sentence):
    run = varied(norm=norm, eps=3.0)
    text = publish.paper_text(run)
    assert (in_latex in text.latex_row, sentence in text.methods) == (True, True)
    assert f"{norm} eps=3," in str(run)
    assert sentence not in publish.paper_text(changed(run, code="the user's own")).methods


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and bibtex")
def test_the_latex_compiles_with_every_citation_and_any_name(tmp_path):
    name = r"[1]\undefined{x}} $a^b_c$ & 50% #1 ~ ^^5c <|> `Müller ϵ 𝜖 Łękę 模型 ℓ₂ « 🙂" + ' "a"'
    custom = dataclasses.replace(attacks.pgd(), name=name)
    text = publish.paper_text(varied(norm="L1", **attacked_by(*attacks.ATTACKS, custom)), name)
    table = "\\begin{tabular}{llllll}a \\\\\n" + text.latex_row + "\n\\end{tabular}\n"
    body = table + text.latex_methods + "\\bibliographystyle{plain}\\bibliography{paper}"
    (tmp_path / "paper.tex").write_text(
        "\\documentclass{article}\\begin{document}" + body + "\\end{document}", encoding="utf-8"
    )
    (tmp_path / "paper.bib").write_text(text.bibtex, encoding="utf-8")
    entries = len(re.findall(r"^@", text.bibtex, re.M))
    assert entries >= 11
    latex = ["pdflatex", "-draftmode", "-halt-on-error", "-no-shell-escape", "paper"]
    for command in (latex, ["bibtex", "paper"], latex):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stdout
    assert (tmp_path / "paper.bbl").read_text(encoding="utf-8").count(r"\bibitem") == entries


@pytest.mark.parametrize(
    ("attack", "label", "thorough"),
    [
        ("autoattack", "AutoAttack", True),
        ("a3-plus", "a3-plus", True),
        ("autoattack-rand", "AutoAttack, rand", False),
        (attacks.A3Plus(budget=20), "a3-plus (a budget of 20 gradients per image)", False),
        (attacks.A3Plus(polish=False), "a3-plus, modified", False),
        (attacks.pgd(steps=10, restarts=2), "PGD (10 steps, 2 restarts)", False),
        (attacks.square(queries=1000), "Square (1,000 queries)", False),
        (attacks.pgd().with_osd(), "PGD+OSD", False),
        (attacks.pgd(loss="dlr").with_osd(), "PGD+OSD, modified", False),
        (attacks.pgd(loss="cross-entropy"), "PGD, modified", False),
        (attacks.pgd(step_size=0.01), "PGD, modified", False),
        ("pgd-7", "PGD-7", False),
        (baselines.pgd_k(20, 2 / 255, restarts=3), "PGD-20 (20 steps of 2/255, 3 restarts)", False),
        (dataclasses.replace(baselines.pgd_k(5), name="pgd-10"), "PGD-10, modified", False),
        (dataclasses.replace(attacks.pgd(20, 1), name="pgd-20"), "PGD-20, modified", False),
        (attacks.fgsm("margin"), "FGSM (margin loss, 1 step)", False),
        (attacks.apgd(loss=lambda logits, label: -logits[label]), "APGD (custom loss, 100 steps)", False),
        (dataclasses.replace(attacks.pgd(), name="autoattack"), "AutoAttack, modified", False),
        (dataclasses.replace(attacks.pgd(), name="mine, v2"), "mine, v2", False),
    ],
)
def test_an_attack_is_called_what_it_was(attack, label, thorough):
    report = varied(**attacked_by(attack))
    assert (attack_label(report), is_thorough(report)) == (label, thorough)


@pytest.mark.parametrize(
    ("attack", "words"),
    [
        ("fgsm", "FGSM (Goodfellow et al., 2015), cross-entropy loss, 1 step,"),
        ("pgd-20", "cross-entropy loss from a random start (Madry et al., 2018), 20 steps of 0.25 eps,"),
        ("pgd-5", "5 steps of 0.5 eps,"),
        (baselines.pgd_k(10, np.float32(0.5)), "10 steps of 0.5, as"),
        (attacks.apgd(loss="dlr"), "APGD (Croce and Hein, 2020), DLR loss, 100 steps,"),
    ],
)
def test_the_methods_give_the_loss_and_the_step(attack, words):
    assert words in publish.paper_text(varied(**attacked_by(attack))).methods


def test_every_attack_has_a_citation():
    described = own_attacks(varied(**attacked_by(*attacks.ATTACKS)))
    assert len(described) == len(attacks.ATTACKS)
    assert [attack.label for attack in described if not attack.papers or "modified" in attack.label] == []


def test_the_methods_tell_what_qualifies_the_figure():
    shares = [*linear_run().shares, AttackShare("outside:Tramer", 3, 0, 0, 0)]
    report = varied(shares=shares, stochastic=True, findings=[Finding("zero-gradients", "")])
    text = publish.paper_text(report)
    for part in ("Tramer, were verified and merged in, which broke 3 more", "randomised", "zero-gradients"):
        assert part in text.methods
    assert "+ Tramer (outside)" in text.latex_row


@pytest.mark.parametrize(
    ("goal", "words"),
    [
        ({"reject_class": 9}, "misclassified and accepted, with class 9 standing for rejection"),
        ({"top_k": 3}, "its label was not among the 3 highest logits"),
        ({"goal": "0123abcd"}, "the goal function of the model's output was positive"),
    ],
)
def test_the_methods_say_what_counted_as_a_break(goal, words):
    description = dataclasses.replace(linear_run().description, goal=goal)
    methods = publish.paper_text(dataclasses.replace(linear_run(), description=description)).methods
    assert words in methods
    assert "maximised the margin of this goal" in methods
    assert "of this goal" not in publish.paper_text(linear_run()).methods


def test_each_radius_gets_a_row():
    distances = np.array([0.05, 0.15, 0.15, np.inf])
    report = with_outcomes([0, 0, 0, 1], eps=0.2, radii=[0.1, 0.2], witness_distance=distances)
    assert re.findall(r"= (\S+)\$.* & (\S+) \\\\", publish.paper_text(report).latex_row) == [
        ("0.1", "75.00"),
        ("0.2", "25.00"),
    ]


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ({}, "100 images"),
        ({"dataset": "cifar100"}, "the first 100 of the 10,000 CIFAR-100 test images"),
        ({"dataset": "cifar10"}, "100 images"),  # the fingerprint is not that set's
        ({"dataset": "cifar100", "data": "own.npz"}, "100 images"),
        ({"dataset": "cifar100", "split": "train"}, "100 images of CIFAR-100 (split train)"),
        ({"dataset": "imagenet", "image_list": "/a.txt"}, "100 images of ImageNet (from a list of files)"),
        ({"dataset": "svhn_cropped"}, "100 images of svhn_cropped"),
    ],
)
def test_a_test_set_is_named_only_on_evidence(source, phrase):
    assert f" on {phrase} with " in publish.paper_text(with_outcomes([1] * 100, source=source)).methods


def test_the_known_fingerprints_are_those_of_the_real_test_sets(reference_dir):
    for dataset in ("cifar10", "mnist"):
        images, labels = load_npz(reference_dir / f"data/{dataset}_test.npz")
        known = {n: digest for (name, n), digest in data_sets.fingerprints().items() if name == dataset}
        assert {n: Images(images[:n]).fingerprint(labels[:n]) for n in known} == known
        assert 10_000 in known


@pytest.mark.parametrize(
    "setting",
    [field.name for field in dataclasses.fields(Rule) if field.name not in ("targeted", "function")],
)
def test_every_setting_of_a_goal_makes_another_run_and_is_put_in_words(setting):
    rule, plain = Rule(**{setting: 3}), linear_run()
    run = dataclasses.replace(plain, description=dataclasses.replace(plain.description, goal=rule.settings))
    assert run.restrictions.rule == rule and not run.is_standard
    assert setting in run.description.differences(plain.description)
    assert "3" in run.condition_phrases[0]
    sentences, plain_sentences = (publish.paper_text(each).methods.split(". ") for each in (run, plain))
    assert any("3" in sentence for sentence in set(sentences) - set(plain_sentences))
