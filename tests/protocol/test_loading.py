"""Loading, validation and round trips of protocol files."""

import pytest

import segeval
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, ROOT

VALID_PROTOCOL = (
    "structures:\n  liver: 1\nmetrics: [dice, hd95]\nsurface:\n  percentile_rule: pooled\n"
)


@pytest.mark.parametrize(
    ("text", "line", "hint"),
    [
        ("metrics: [dice]\nsurfce: {}", 2, "Did you mean 'surface'?"),
        ("surface:\n  method: voxel\n  tolerence_mm: 1", 3, "Did you mean 'tolerance_mm'?"),
        ("tolerance_mm: 1", 1, "belongs under 'surface:'"),
        ("structures:\n  a: {reference: 1, predicton: 2}", 2, "Did you mean 'prediction'?"),
        ("metrics: [dice]\n\nmetrics: [iou]", 3, "duplicate key 'metrics', first on line 1"),
        ("structures:\n  1: 1\n  '1': 2", 3, "duplicate key"),
        ("surface:\n  percentile_rule: poled", 2, "Did you mean 'pooled'?"),
        ("surface:\n  tolerance_mm: -1", 2, "greater than or equal to 0"),
        ("surface:\n  tolerance_mm: .nan", 2, "finite"),
        ("surface:\n  tolerance_mm: 1,5", 2, "valid number"),
        ("structures:\n  a: true", 2, "a number"),
        ("structures:\n  a: 1.5", 2, "integer"),
        ("structures:\n  background: 0", 2, "background"),
        ("structures:\n  a: []", 2, "is empty"),
        ("structures: {a: 9}\nignore_label: 9", 2, "also a label of 'a'"),
        ("empty: {penalty_mm: big}", 1, "diagonal or a positive number"),
        ("geometry: {spacing: [1, 0, 1]}", 1, "positive numbers"),
        ("metrics:\n  - dice\n  - dise", 3, "Did you mean 'dice'?"),
        ("metrics: [sensitivity]", 1, "'recall'"),
        ("metrics: [jaccard]", 1, "'iou'"),
        ("metrics: [PPV]", 1, "'precision'"),
        ("metrics: [asd]", 1, "'masd'"),
        ("metrics: [hd101]", 1, "not a metric"),
        ("metrics: [dice, Dice]", 1, "twice"),
        ("\npreset: defualt", 2, "Did you mean 'default'?"),
        ("surface:\n\tmethod: voxel", 2, "Indent with spaces"),
        ("metrics: !!python/name:os.system ''", 1, "not valid YAML"),
    ],
)
def test_errors_report_line_number(study, text, line, hint):
    result = study.add(CUBE, CUBE).run_cli("--config", study.write_config(text))
    assert result.code == 2
    assert f"config.yaml, line {line}: " in result.err and hint in result.err
    assert not study.out.exists()


@pytest.mark.parametrize(
    "content",
    [
        VALID_PROTOCOL.encode("utf-8-sig"),
        VALID_PROTOCOL.encode("utf-16"),
        VALID_PROTOCOL.replace("\n", "\r\n\r\n").encode(),
        VALID_PROTOCOL.replace("dice, hd95", "Dice, HD95").replace("pooled", "Pooled").encode(),
        f"---\n# title\n{VALID_PROTOCOL}empty:\n".encode(),
    ],
)
def test_file_encodings_and_formats(study, content):
    clean = segeval.load_protocol(study.write_config(VALID_PROTOCOL))
    (study.root / "other.yaml").write_bytes(content)
    assert segeval.load_protocol(study.root / "other.yaml").to_dict() == clean.to_dict()


def test_names_are_preserved(study):
    protocol = segeval.load_protocol(study.write_config("structures: {007: 1, no: 2, 1.10: 3}"))
    assert list(protocol.structures) == ["007", "no", "1.10"]


@pytest.mark.parametrize(
    "text",
    [
        "[" * 5000,
        "a: &a [*a]",
        "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
        "#" * (1 << 20),
        "- a list",
    ],
    ids=["deep", "recursive", "aliases", "large", "list"],
)
def test_pathological_files_are_refused(study, text):
    with pytest.raises(segeval.ProtocolError, match=r"config\.yaml"):
        segeval.load_protocol(study.write_config(text))


@pytest.mark.parametrize(
    "text", ["", VALID_PROTOCOL, "structures: {'=x': {reference: [1], tolerance_mm: 1e-7}}"]
)
def test_resolved_protocol_reproduces_run(study, text):
    study.add(CUBE_SHIFTED_X, CUBE).run_cli("--config", study.write_config(text))
    first = {path.name: path.read_bytes() for path in study.out.glob("*.*") if path.is_file()}
    assert study.run_cli("--config", study.out / "protocol.yaml").code == 0
    assert {name: (study.out / name).read_bytes() for name in first} == first
    assert (b"structures" in first["protocol.yaml"]) == bool(text)


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda config_path: config_path.stem
)
def test_example_protocols_run(study, path):
    plugins = [
        argument
        for plugin_path in path.parent.glob(f"{path.stem}.py")
        for argument in ("--plugin", plugin_path)
    ]
    assert study.add(CUBE_SHIFTED_X, CUBE).run_cli("--config", path, *plugins).code == 0


def test_general_example_equals_defaults():
    assert (
        segeval.load_protocol(ROOT / "configs/general.yaml").to_dict()
        == segeval.load_protocol().to_dict()
    )


def test_label_before_name_suggests_correct_syntax():
    with pytest.raises(segeval.ProtocolError, match="Write 'liver: 1'"):
        segeval.load_protocol({"structures": {1: "liver"}})
