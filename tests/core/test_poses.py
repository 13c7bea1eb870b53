"""Poses as people type them, and as spreadsheets, pandas and NumPy save them."""

import csv
import io
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import labrig
from labrig import InputError, Pose
from labrig.core.pose_files import POSE_COLUMNS
from labrig.core.pose_parsing import load_poses, parse_poses


def load_text(directory, text):
    (directory / "poses.csv").write_bytes(text.encode())
    return load_poses(directory / "poses.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "angle_deg,zoom_mm\n-7.5,0\n15,5\n",
        "id,angle_deg,zoom_mm,remark\n1,-7.5,0,left\n2,15,5,\n",
        "Poses, set für Jan\r\n\r\nZoom (mm);Angle (deg)\r\n;-7,5\r\n;\r\n5;15\r\n",
        'sep=\t\n"angle"\t"zoom"\n"-7.5"\t0\n15°\t5',
    ],
)
def test_spreadsheet_pose_files_load(tmp_path, text, encoding):
    (tmp_path / "poses.CSV").write_bytes(text.encode(encoding))
    assert load_poses(str(tmp_path / "poses.CSV")) == (Pose(-7.5), Pose(15, 5))


@pytest.mark.parametrize(
    "text",
    [
        ",angle_deg,zoom_mm\n0,-7.5,0.0\n1,15.0,5.0\n",  # DataFrame.to_csv
        ",Unnamed: 0,angle_deg,zoom_mm\n0,0,-7.5,\n1,1,15.0,5.0\n",  # The same, after a round trip.
        "   angle_deg  zoom_mm\n       -7.5      0.0\n       15.0      5.0",  # DataFrame.to_string(index=False)
        " angle_deg zoom_mm\n0 -7.5 0\n1 15.0 5\n",  # DataFrame.to_csv(sep=" ")
        '"","angle","zoom"\n"1",-7.5,0\n"2",15,5\n',  # R's write.csv
        "name,angle,zoom\nleft,-7.5,0\nright,15,5\nTotal,7.5,5\nAverage:,3.75,2.5\n",
        "angle,zoom\ndeg,mm\n-7.5,0\n15,5\n",
        "angle;zoom\n-7,5;0\n15;5\nSumme;5\n",
        'angle,zoom,note\n-7.5 deg,0 mm,"two\n30,0"\nangle,zoom,note\n15°,5mm,total darkness\n',
        "Angle and zoom for run 3\n# angle, zoom, in that order\n#,Angle [degrees],zoom\n1,-7.5,0\n2,15,5\n",
        'angle,zoom\n"-7,5",0\n15,"5,000"\n',
    ],
)
def test_exported_pose_files_load(tmp_path, text):
    assert load_text(tmp_path, text) == (Pose(-7.5), Pose(15, 5))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"delimiter": ","},
        {"header": "angle_deg zoom_mm"},
        {"header": "angle_deg,zoom_mm", "delimiter": ","},
        {"header": "angle zoom", "fmt": "%7.3f", "comments": ""},
    ],
)
def test_numpy_text_files_load(tmp_path, options):
    np.savetxt(tmp_path / "poses.dat", [[-7.5, 0], [15, 5]], **options)
    assert load_poses(str(tmp_path / "poses.dat")) == (Pose(-7.5), Pose(15, 5))


def test_numpy_arrays_load(tmp_path):
    angles, table = np.array([-7.5, 15]), np.array([[-7.5, 0], [15, 5]])
    np.savetxt(tmp_path / "angles.txt", angles)
    np.save(tmp_path / "table.npy", table)
    assert load_poses(tmp_path / "angles.txt") == load_poses(angles) == (Pose(-7.5), Pose(15))
    assert load_poses(tmp_path / "table.npy") == load_poses(table) == (Pose(-7.5), Pose(15, 5))
    np.save(tmp_path / "table.npy", np.eye(4))
    with pytest.raises(InputError, match=r"shape \(4, 4\)"):
        load_poses(tmp_path / "table.npy")


@pytest.mark.parametrize(
    "text",
    [
        'angle,distance\n7.5,"1,200"',
        'angle,distance\n7.500,"1,200.00"',
        "angle;distance\n7,5;1.200",
        "angle;distance\n7,5;1\u00a0200",
        "angle;distance\n7.5;1'200",
    ],
)
def test_other_numbers_identify_a_thousands_separator(tmp_path, text):
    assert load_text(tmp_path, text) == (Pose(7.5, 0, 1200),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('angle,distance\n15,"1,200"', r"line 2: 1,200 may be 1\.2 or 1200"),
        ("angle;distance\n15;1.200", r"line 2: 1\.200 may be 1\.2 or 1200"),
        ("id,angle\n1,10\n2,20\nYhteensä,30", "line 4: .*Yhteensä"),
        ("id,angle\n1,10\n2,20\n,30", "line 4: .*total"),
        ("7,5\n15,0\n", "no header row"),
        ("angle_deg,zoom_mm\n7,5,0\n", "0 is in no column"),
        ("angle_deg,tilt\n1,2\n", "unknown column 'tilt'"),
        ("angle,zom\n1,2.0e+00\n", "unknown column 'zom'"),
        ("angle,zoom (%)\n1,20\n", "unknown column 'zoom%'"),
        ("angle (rad),zoom\n0.5,0\n", "unknown column 'anglerad'"),
        ("angle,distance\n0,5 cm\n", "line 2: '5 cm' in distance_mm"),
        ("angle\n#DIV/0!\n", "line 2: '#DIV/0!'"),
        ("angle,zoom\n,5\n", "angle is empty"),
        ("angle,Angle (deg)\n1,2\n", "twice"),
        ('angle,note\n0,"open\n15,\n', "quotes"),
        ("angle\n5\n\nangle,zoom\n0,5\n", "line 4"),
        (",zoom\n-15,5\n", "-15 is in no column"),
        ("", "no poses"),
    ],
)
def test_ambiguous_pose_file_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_text(tmp_path, text)


@given(
    triples=st.lists(st.tuples(*[st.integers(-9000, 9000).map(lambda n: n / 100)] * 3), min_size=1, unique=True),
    columns=st.permutations(POSE_COLUMNS),
    separator=st.sampled_from(",;\t|"),
    decimal_mark=st.sampled_from(".,"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    has_index=st.booleans(),
)
def test_pose_tables_round_trip(tmp_path_factory, triples, columns, separator, decimal_mark, quoting, has_index):
    rows = [["", *columns]]
    rows += [[index, *(str(n).replace(".", decimal_mark) for n in triple)] for index, triple in enumerate(triples)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(row if has_index else row[1:] for row in rows)
    expected = tuple(Pose(**dict(zip(columns, triple, strict=True))) for triple in triples)
    assert load_text(tmp_path_factory.getbasetemp(), text.getvalue()) == expected


@given(
    st.sampled_from(["", "angle\n", "id,angle,zoom\n", "# angle zoom\n"]), st.text('0159-+.,;e"# \t\n\0', max_size=20)
)
def test_any_pose_file_is_read_or_refused(tmp_path_factory, header, body):
    with suppress(InputError):
        poses = load_text(tmp_path_factory.getbasetemp(), header + body)
        assert np.isfinite([list(vars(pose).values()) for pose in poses]).all()


def test_short_utf_8_file_is_decoded_as_utf_8(tmp_path):
    (tmp_path / "poses.csv").write_text("angle\n−7.5\n", encoding="utf-8")
    assert load_poses(tmp_path / "poses.csv") == (Pose(-7.5),)


def test_pose_ranges():
    assert parse_poses("-30:30:5") == tuple(map(Pose, range(-30, 31, 5)))
    assert parse_poses("0.3:0:0.1, 0/-5:5:10") == (*map(Pose, (0.3, 0.2, 0.1, 0)), Pose(0, -5), Pose(0, 5))
    with pytest.raises(InputError, match="limit"):
        parse_poses("0:90000:0.001/0:90000:0.001")


@given(st.lists(st.tuples(*[st.integers(-900, 900).map(lambda n: n / 10)] * 3), unique=True))
def test_poses_round_trip_through_text(triples):
    assert parse_poses(", ".join("/".join(map(str, triple)) for triple in triples)) == tuple(Pose(*t) for t in triples)


@given(st.text("0123456789-+.:/, einfa°", max_size=14))
def test_parsed_poses_are_finite_or_refused(text):
    try:
        assert np.isfinite([list(vars(pose).values()) for pose in parse_poses(text)]).all()
    except InputError as error:
        assert str(error).startswith("poses: ")


def test_pose_count_errors_give_the_count_and_the_limit():
    with pytest.raises(InputError, match="poses: there are 65, and the limit is 64"):
        labrig.load_plan(poses="0:64:1")
    with pytest.raises(InputError, match=r"poses: there are 0\. Give at least 1"):
        labrig.load_plan(poses=[])
