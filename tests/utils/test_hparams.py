import pytest
from hyperpyyaml import load_hyperpyyaml

from robust_sb.utils.hparams import resolve_extends

BASE = """\
seed: 1
folder: !ref base/<seed>
pool: !new:torch.nn.MaxPool2d
    kernel_size: (2, 2)
    ceil_mode: True
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "base.yaml").write_text(BASE)
    (tmp_path / "own").mkdir()

    def load(text, overrides="", encoding="utf-8"):
        (tmp_path / "own" / "mine.yaml").write_bytes(text.encode(encoding))
        path, overrides = resolve_extends(str(tmp_path / "own" / "mine.yaml"), overrides)
        with open(path, encoding="utf-8") as file:
            return load_hyperpyyaml(file, overrides)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_references_and_arguments_follow_the_command_line_then_the_file(load, encoding):
    text = "extends: ../base.yaml\r\nfolder: !ref café/<seed>\r\npool:\r\n    stride: (1, 3)\r\n"
    hparams = load(text, "seed: 2\npool: {padding: 1}", encoding)
    pool = hparams["pool"]
    assert hparams["folder"] == "café/2"
    assert (pool.kernel_size, pool.stride, pool.padding, pool.ceil_mode) == (
        (2, 2),
        (1, 3),
        1,
        True,
    )


def test_a_file_may_extend_one_that_extends_another(load, tmp_path):
    (tmp_path / "middle.yaml").write_text("extends: base.yaml\nseed: 5\nfolder: middle")
    hparams = load("extends: ../middle.yaml\nseed: 7")
    assert (hparams["seed"], hparams["folder"]) == (7, "middle")


def test_a_class_may_be_repeated_but_not_changed_through_a_file_that_omits_it(load, tmp_path):
    (tmp_path / "middle.yaml").write_text("extends: base.yaml\npool: {padding: 1}")
    text = "extends: ../middle.yaml\npool: !new:torch.nn.{}Pool2d\n    stride: 3"
    pool = load(text.format("Max"))["pool"]
    assert (pool.stride, pool.padding) == (3, 1)
    with pytest.raises(ValueError, match="only the arguments"):
        load(text.format("Avg"))


def test_a_whole_file_and_its_overrides_stay_as_they_are(load, tmp_path):
    path = str(tmp_path / "base.yaml")
    assert resolve_extends(path, "seed: 2") == (path, "seed: 2")


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("extends: base.yaml", ValueError, "base.yaml, which does not exist"),
        ("extends: mine.yaml", ValueError, "leads back to it"),
        ("extends: ../base.yaml\nsead: 2", KeyError, "'sead' not found"),
        (
            "extends: ../base.yaml\npool: !new:torch.nn.AvgPool2d {stride: 1}",
            ValueError,
            "mine.yaml has !new:torch.nn.AvgPool2d where .*base.yaml has !new:torch.nn.MaxPool2d",
        ),
    ],
)
def test_a_mistake_is_named(load, text, error, message):
    with pytest.raises(error, match=message):
        load(text)
