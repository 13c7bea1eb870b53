"""Which results `labrig.report` averages, and which it keeps apart."""

import os
import sys
from itertools import count

import pytest

import labrig
from labrig.sessions.reporting import pooled
from labrig.sessions.scoring.result_sets import VictimIdentity, save_victim_identities
from labrig.sessions.storage.directory import create_session
from labrig.sessions.storage.metadata import SessionMetadata
from labrig.sessions.storage.records import Result
from labrig.sessions.storage.results import save_results
from tests.support import read_csv

FRAME_NUMBERS = count()


def create_cell(success=True, **changes):
    values = {"method": "a", "pattern": "p", "reference": "r", "classifier": "net", "pose_seen": True}
    values |= {"clean_label": 0, "clean_name": "", "predicted": 1, "predicted_name": "", "confidence": 1}
    values |= {"delta_e": 2, "delta_e_denoised": 1, "delta_e_p99": 4, "l2": 1, "linf": 1, "ssim": 1}
    return Result(**values | changes, success=success, frame=f"frame-{next(FRAME_NUMBERS)}")


@pytest.fixture
def create_directory(tmp_path):
    def create(subject, cells, plan=None, labels="", result_sets=None, **fields):
        plan = {"poses": [0, 15], "classifiers": sorted({cell.classifier for cell in cells}), **(plan or {})}
        metadata = SessionMetadata(kind="session", name=subject, subject=subject, plan=plan, **fields)
        directory = tmp_path / f"session-{len(list(tmp_path.iterdir()))}"
        with create_session(directory, metadata, lambda _: None) as store:
            for name, results in {"": cells, **(result_sets or {})}.items():
                save_results(store, results, name)
            if labels:
                save_victim_identities(store, {"net": VictimIdentity(labels=labels)})
        return directory

    return create


def pool(directories, *columns, file_name="table.csv", has_figures=False):
    with pytest.MonkeyPatch.context() as patch:
        for name in () if has_figures else ("render_svg", "render_pdf"):  # They would take most of this file's time.
            patch.setattr(pooled, name, lambda *_: b"")
        directory, _ = labrig.report(directories, directories[0].parent / "pooled")
    return [tuple(row[column] for column in columns) for row in read_csv(directory / file_name)]


def test_each_object_counts_once_whatever_its_repeats_and_cells(create_directory):
    directories = [create_directory("mug", [create_cell() for _ in range(5)]) for _ in range(3)]
    assert pool(directories, "objects", "sessions", "interval_over") == [("1", "3", "repeats")]
    directories.append(create_directory("ball", [create_cell(False)]))
    assert pool(directories, "success", "objects", "cells", "interval_over") == [("0.5", "2", "16", "objects")]


def test_equal_rates_have_an_interval(create_directory):
    directories = [create_directory(name, [create_cell(), create_cell(False)]) for name in "abc"]
    ((low, high),) = pool(directories, "low", "high")
    assert (float(low), float(high)) == pytest.approx((0.146, 0.854), abs=0.01)


def test_a_copy_is_not_a_repeat(create_directory):
    cells = [create_cell()]
    assert pool([create_directory("mug", cells), create_directory("mug", cells)], "sessions") == [("1",)]


def test_the_template_name_identifies_no_object(create_directory, tmp_path):
    assert pool([create_directory("my-object", [create_cell()]) for _ in range(2)], "objects") == [("2",)]
    assert "name no object" in (tmp_path / "pooled/report.html").read_text()


@pytest.mark.parametrize(
    ("column", "cell_changes", "session_changes", "expected"),
    [
        ("classifier", {"classifier": "other"}, {}, "other"),
        ("classifier", {}, {"weights": {"net": "0123456789"}}, "net (weights 01234567)"),
        ("labels", {}, {"labels": "10 classes abc"}, "10 classes abc"),
        ("poses", {"pose_seen": False}, {}, "unseen"),
        ("variant", {"variant": "paper"}, {}, "paper"),
        ("variant", {}, {"plan": {"a": {"variant": "paper"}}}, "paper"),  # Format 1 has it only in the plan.
        ("gradients", {"gradients": "queries"}, {}, "queries"),
        ("condition", {}, {"condition": "lights-on"}, "lights-on"),
    ],
)
def test_different_experiments_are_apart_and_named(create_directory, column, cell_changes, session_changes, expected):
    first = create_directory("mug", [create_cell()], labels="1000 classes def")
    second = create_directory("ball", [create_cell(False, **cell_changes)], **session_changes)
    rows = pool([first, second], "success", "objects", column)
    assert len(rows) == 2 and ("0.0", "1", expected) in rows
    for name in ("report.html", "table.tex"):
        assert expected in (first.parent / "pooled" / name).read_text()


def test_scoring_poses_and_transfer_victims_stay_out_of_table_one(create_directory):
    cells = [
        create_cell(),
        create_cell(False, angle_deg=15, pose_seen=False),
        create_cell(angle_deg=7, pose_seen=False),
    ]
    plan = {"classifiers": ["net"], "victims": ["other"]}
    directory = create_directory("mug", [*cells, create_cell(False, classifier="other")], plan)
    assert pool([directory], "classifier", "evaluation", "poses", "success", "cells") == [
        ("net", "", "planned", "0.5", "2"),
        ("net", "", "sampled", "1.0", "1"),
        ("net", "", "unseen", "0.5", "2"),
        ("other", "transfer from net", "sampled", "0.0", "1"),
    ]
    assert set(pool([directory], "classifier", "panel", file_name="curves.csv")) == {
        ("net", "untargeted, planned poses"),
        ("net", "untargeted, scoring poses"),
        ("other", "untargeted, all poses"),
    }


def test_conditions_are_pooled_by_name(create_directory):
    def create_sets():
        return {
            "condition-dark": [create_cell(False, condition="dark")],
            "condition-new": [create_cell(condition="new", pattern="recalibrated")],
        }

    directories = [create_directory(name, [create_cell()], result_sets=create_sets()) for name in "ab"]
    assert pool(directories, "condition", "evaluation", "success", "objects") == [
        ("", "", "1.0", "2"),
        ("dark", "non-adaptive", "0.0", "2"),
        ("new", "", "1.0", "2"),
    ]


def test_comparisons_use_only_the_cells_that_both_methods_have(create_directory):
    def create_cells():
        return [
            *(create_cell(), create_cell(False, angle_deg=15)),
            create_cell(False, method="b", delta_e_denoised=1.5),
            create_cell(False, method="random", variant="a"),
        ]

    directories = [create_directory(str(index), create_cells()) for index in range(8)]
    columns = "first", "second", "success", "higher", "p_adjusted", "delta_e_denoised"
    assert pool(directories, *columns, file_name="comparisons.csv") == [
        ("a", "b", "1.0", "8", "0.015625", "-0.5"),
        ("a", "random (a)", "1.0", "8", "0.015625", "0.0"),
    ]


def test_failed_attacks_have_no_success_rate(create_directory):
    directory = create_directory("mug", [create_cell(False, excluded="attack_failed")])
    assert pool([directory], "success", "failed_cells") == [("", "1")]


def test_denoised_columns_need_every_object(create_directory, tmp_path):
    directories = [create_directory("mug", [create_cell()])]
    assert pool(directories, "delta_e_denoised", "delta_e_p99") == [("1.0", "4.0")]
    assert len(set(pool(directories, "metric", file_name="curves.csv"))) == 3
    latex = (tmp_path / "pooled/table.tex").read_text()
    assert r"$\Delta$E denoised & $\Delta$E p99" in latex and "mean over pixels of the largest" in latex
    directories.append(create_directory("ball", [create_cell(delta_e_denoised=None, delta_e_p99=None)]))
    assert pool(directories, "delta_e", "delta_e_denoised") == [("2.0", "")]
    assert set(pool(directories, "metric", file_name="curves.csv")) == {("delta_e",)}


def test_names_stay_text_in_every_format(create_directory, tmp_path):
    name = r"[1]$\frac<b>_"
    pool([create_directory(name, [create_cell(method=name, classifier=name)])], has_figures=True)
    assert (tmp_path / "pooled/curves.pdf").read_bytes().startswith(b"%PDF")
    assert "<b>" not in (tmp_path / "pooled/report.html").read_text()
    assert r"{[}1{]}\$\textbackslash{}frac\textless{}b\textgreater{}\_ &" in (tmp_path / "pooled/table.tex").read_text()


@pytest.mark.parametrize("change", [{"moves": "object"}, {"simulated": True}])
def test_different_benches_are_refused(create_directory, change):
    cell = create_cell()
    with pytest.raises(labrig.InputError, match="cannot be pooled"):
        pool([create_directory("a", [cell]), create_directory("b", [cell], **change)])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_directory_with_a_latin_1_name_is_pooled(create_directory, tmp_path):
    directory = create_directory("my-object", [create_cell()]).rename(tmp_path / os.fsdecode(b"caf\xe9"))
    assert pool([directory], "objects") == [("1",)]
