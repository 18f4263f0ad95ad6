import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import soundfile
import torch
from hyperpyyaml import load_hyperpyyaml
from speechbrain.dataio.dataio import read_audio

from robust_sb.check.hparams import Hparams
from robust_sb.check.pipeline import Pipeline
from robust_sb.cli import main

RECIPES = sorted((Path(__file__).parents[2] / "recipes/ASR/hparams").glob("*.yaml"))
FEATURES = """\
data_folder: !PLACEHOLDER
noise_folder: !PLACEHOLDER
sample_rate: 16000
kernel: 31
__folder: !apply:os.makedirs [never]
lm: !new:not_installed.Model
compute_features: !new:speechbrain.lobes.features.Fbank
    sample_rate: !ref <sample_rate>
    n_mels: 20
normalize: !new:speechbrain.processing.features.InputNormalization
"""
BRANCHFORMER = (
    FEATURES
    + """\
CNN: !new:speechbrain.lobes.models.convolution.ConvolutionFrontEnd
    input_shape: (8, 10, 20)
    num_blocks: 2
    num_layers_per_block: 1
    out_channels: (4, 4)
    kernel_sizes: (3, 3)
    strides: (2, 2)
    residuals: (False, False)
Transformer: !new:speechbrain.lobes.models.transformer.TransformerASR.TransformerASR  # big
    input_size: 20
    tgt_vocab: 9
    d_model: 8
    nhead: 2
    num_encoder_layers: 1
    num_decoder_layers: 0
    encoder_module: branchformer
    attention_type: RelPosMHAXL
    csgu_linear_units: 8
    kernel_size: !ref <kernel>
    normalize_before: True
    causal: False
modules:
    CNN: !ref <CNN>
    Transformer: !ref <Transformer>
    lm: !ref <lm>
"""
)
OTHER_MODELS = {
    "wrapped": BRANCHFORMER
    + """\
enc: !new:speechbrain.lobes.models.transformer.TransformerASR.EncoderWrapper [!ref <Transformer>]
encoder: !new:speechbrain.nnet.containers.LengthsCapableSequential
    features: !ref <compute_features>
    normalize: !ref <normalize>
    cnn: !ref <CNN>
    enc: !ref <enc>
""",
    "ecapa": FEATURES
    + """\
embedding_model: !new:speechbrain.lobes.models.ECAPA_TDNN.ECAPA_TDNN
    input_size: 20
    channels: [8, 8, 8, 8, 24]
""",
    "no class of ours": FEATURES
    + """\
enc: !new:torch.nn.Sequential
    - !new:speechbrain.nnet.CNN.Conv1d {out_channels: 2, kernel_size: 9, in_channels: 20}
""",
}
HEAD = "ID,duration,wav,wrd\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hparams.yaml").write_text(BRANCHFORMER)
    Path("data.csv").write_text(HEAD + row("good", 16000))


def row(name, samples, text="yes", rate=16000, channels=1, declared=None):
    noise = np.random.default_rng(0).uniform(-0.1, 0.1, (samples, channels))
    soundfile.write(f"{name}.wav", noise, rate)
    return f"{name},{declared or samples / rate},$data_root/{name}.wav,{text}\n"


@pytest.fixture
def run(capsys):
    def run(*args, rows=None, hparams="hparams.yaml", manifest="data.csv"):
        if rows is not None:
            Path(manifest).write_text(rows, encoding="utf-8")
        status = main(["check", str(hparams), "--manifest", manifest, "--data_folder=.", *args])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in args else out + err

    return run


def found(report):
    return [(finding["kind"], finding["id"]) for finding in report["findings"]]


def stock_modules():
    lines = [line for line in BRANCHFORMER.splitlines() if "lm" not in line and "__" not in line]
    return load_hyperpyyaml("\n".join(lines), {"data_folder": ".", "noise_folder": "."})


def encode(modules, path):
    x, lengths = modules["compute_features"](read_audio(path)[None]), torch.ones(1)
    return modules["Transformer"].encode(modules["CNN"](modules["normalize"](x, lengths)), lengths)


def apply(changes):
    lines = Path("hparams.yaml").read_text().splitlines()
    for change in changes:
        if change["line"] is None:
            lines.append(change["new"])
        else:
            assert lines[change["line"] - 1] == change["old"]
            lines[change["line"] - 1] = change["new"]
    Path("hparams.yaml").write_text("\n".join(lines))


def test_clean_data_passes_and_nothing_is_written_or_built_in_vain(run):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, report = run("--json")
    assert (status, report["version"], report["findings"]) == (0, 1, [])
    assert report["min_samples"] == 9600
    assert report["limiting_layer"] == "Transformer.encoder.layers.0.convolution_branch.csgu.conv"
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_too_short_is_exactly_what_crashes_and_the_printed_change_cures_it(run):
    sizes = [(1, 16000), (9599, 16000), (9600, 16000), (9599, 8000), (9600, 8000)]
    rows = [row(f"{samples}_{rate}", samples, rate=rate) for samples, rate in sizes]
    modules, crashed = stock_modules(), []
    for name in [line.split(",")[0] for line in rows][::-1]:
        try:
            encode(modules, f"{name}.wav")
        except RuntimeError:
            crashed.insert(0, name)
    status, report = run("--json", rows=HEAD + "".join(rows))
    assert status == 1 and len(crashed) == 3
    assert [name for kind, name in found(report) if kind == "too_short"] == crashed
    assert all(":robust_sb.lobes." in change["new"] for change in report["yaml_changes"])
    apply(report["yaml_changes"])
    _, report = run("--json")
    assert (report["min_samples"], report["yaml_changes"]) == (1, [])
    assert {kind for kind, _ in found(report)} == {"sample_rate"}


@pytest.mark.parametrize(
    ("model", "minimum"), [("wrapped", 9600), ("ecapa", 4 * 160), ("no class of ours", 4 * 160)]
)
def test_other_pipelines_are_found_measured_and_cured(run, model, minimum):
    Path("hparams.yaml").write_text(OTHER_MODELS[model])
    _, report = run("--json")
    assert report["min_samples"] == minimum
    apply(report["yaml_changes"])
    assert run("--json")[1]["min_samples"] == report["min_samples_after_changes"] == 1


def test_a_conversion_of_all_modules_counts_without_building_the_rest(run):
    apply([{"line": None, "new": "__all: !apply:robust_sb.convert {model: !ref <modules>}"}])
    assert run("--json")[1]["min_samples"] == 1


def test_equal_layers_share_their_weights_inside_the_check_only():
    Path("hparams.yaml").write_text(
        "enc: !new:torch.nn.Sequential\n" + "    - !new:torch.nn.Linear [256, 256]\n" * 2
    )
    checked = Pipeline(Hparams("hparams.yaml"), ["enc"]).stages[0]
    assert checked[0].weight.data_ptr() == checked[1].weight.data_ptr()
    assert torch.nn.Linear(256, 256).weight.data_ptr() != checked[0].weight.data_ptr()


def test_a_minimum_that_convert_cannot_lower_is_left_to_the_sampler(run):
    Path("hparams.yaml").write_text(FEATURES + "enc: !new:torch.nn.AvgPool2d [3]\n")
    assert "MinLengthSampler(dataset, 0.02)" in run()[1]


@pytest.mark.parametrize(
    ("args", "minimum"),
    [
        (["--kernel", "3"], 640),
        (["--sample_rate=8000"], 4800),
        (["--pipeline", "compute_features,CNN"], 320),
        (["--pipeline", "none"], 1),
    ],
)
def test_overrides_and_a_named_pipeline_change_the_minimum(run, args, minimum):
    assert run("--json", *args)[1]["min_samples"] == minimum


def test_each_kind_of_finding_is_judged_on_the_real_audio(run):
    rows = [
        row("good", 16000),
        row("liar", 800, "a", declared=2),
        row("empty", 0),
        row("mute", 16000, " "),
        row("wordy", 16000, "ab" * 14),
        "gone,1,$data_root/gone.wav,yes\n",
        "text,1,data.csv,yes\n",
        row("cd", 44100, rate=44100),
        row("stereo", 16000, channels=2),
        row("ms", 16000, declared=1000),
        row("samples", 16000, declared=16000),
        row("good", 16000),
    ]
    status, report = run("--json", "--tokenizer", "char", rows=HEAD + "".join(rows))
    assert status == 1
    assert found(report) == [
        ("duration_mismatch", "liar"),
        ("too_short", "liar"),
        ("empty_audio", "empty"),
        ("empty_text", "mute"),
        ("ctc_infeasible", "wordy"),
        ("missing_file", "gone"),
        ("unreadable", "text"),
        ("sample_rate", "cd"),
        ("channels", "stereo"),
        ("duration_mismatch", "ms"),
        ("duration_mismatch", "samples"),
        ("duplicate_id", "good"),
        ("stock_loader", None),
    ]
    messages = {finding["id"]: finding["message"] for finding in report["findings"]}
    assert "1.000 s" in messages["ms"] and "count milliseconds" in messages["ms"]
    assert "count samples" in messages["samples"] and "line 13" in messages["good"]


def test_ctc_infeasible_is_exactly_where_torchs_loss_is_infinite(run):
    cases = {f"{n}_{k}": (n, "aa" + "bc" * k) for n in (9600, 10239, 10240) for k in (6, 7, 8)}
    rows = "".join(row(name, *case) for name, case in cases.items())
    modules, expected = stock_modules(), []
    for name, (_, text) in cases.items():
        frames = encode(modules, f"{name}.wav").size(1)
        target = torch.tensor([[ord(char) - 96 for char in text]])
        loss = torch.nn.functional.ctc_loss(
            torch.zeros(frames, 1, 4), target, [frames], [len(text)]
        )
        expected += [("ctc_infeasible", name)] if loss.isinf() else []
    assert len(expected) == 5
    assert found(run("--json", "--tokenizer=char", rows=HEAD + rows)[1]) == expected


def test_a_sentencepiece_model_counts_its_own_tokens(run):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["hello world"]), model_prefix="words", model_type="word",
        vocab_size=5, minloglevel=2,
    )  # fmt: skip
    rows = HEAD + row("fits", 9600, "hello world " * 8) + row("over", 9600, "hello world " * 9)
    _, report = run("--json", "--tokenizer", "words.model", rows=rows)
    assert found(report) == [("ctc_infeasible", "over")]


def test_ctc_on_a_model_without_frames_is_a_finding_about_the_model(run):
    Path("hparams.yaml").write_text(OTHER_MODELS["ecapa"])
    assert found(run("--json", "--tokenizer", "char")[1]) == [("model", None)]


def test_segments_are_judged_by_their_own_length(run):
    spans = {"all": (0, 16000), "part": (100, 900), "none": (100, 100), "past": (0, 32000)}
    table = "".join(f"{name},good.wav,{a},{b}\n" for name, (a, b) in spans.items())
    nested = {
        name: {"wav": {"file": "{here}/good.wav", "start": a, "stop": b}, "length": (b - a) / 16000}
        for name, (a, b) in spans.items()
    }
    expected = [("too_short", "part"), ("empty_audio", "none"), ("duration_mismatch", "past")]
    assert found(run("--json", rows="ID,wav,start,stop\n" + table)[1]) == expected
    _, report = run("--json", "--replace", "here=.", rows=json.dumps(nested), manifest="data.json")
    assert found(report) == expected


def test_a_file_that_stock_refuses_is_checked_and_named(run):
    Path("more.csv").write_text("\ufeffid;Duration;wav\r\nx;1,0;good.wav\r\n", encoding="utf-8")
    _, report = run("--json", "--manifest", "more.csv")
    assert report["num_utterances"] == 2 and found(report) == [("stock_loader", None)]
    assert "more.csv" in report["findings"][0]["message"]


def test_without_audio_the_declared_durations_are_judged(run):
    _, report = run("--json", "--no-audio", rows=HEAD + "a,0.59,x,y\nb,0.6,x,y\nc,nan,x,y\n")
    assert found(report) == [("too_short", "a"), ("duration_mismatch", "c")]


def test_the_text_report_marks_the_minimum_and_escapes_control_characters(run):
    rows = HEAD + row("good", 16000) + row("short", 800).replace("short", "é\x1b[2J\x9b", 1)
    status, text = run("--plot", "plot.png", rows=rows)
    above, below = text.split("-- minimum: 9600 samples (0.6 s at 16000 Hz) --")
    assert status == 1 and above.count(" 1 ##") == below.count(" 1 ##") == 1
    assert "too_short: 1" in text and r"é\x1b[2J\x9b" in text
    assert "+ CNN: !new:robust_sb.lobes.models.convolution.ConvolutionFrontEnd" in text
    assert text.replace("\n", "").isprintable()
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hparams": "gone.yaml"}, "gone.yaml"),
        ({"manifest": "gone.csv"}, "gone.csv"),
        ({"yaml": "a: ["}, "hparams.yaml"),
        ({"rows": HEAD + "a,1,$other/x,y\n"}, "--replace"),
        ({"rows": "ID,sound\na,x\n"}, "--audio-column"),
        ({"rows": "ID,duration,start,wav\na,1,3.0,x\n"}, "--segment-unit"),
        ({"args": ["--audio-path", "{fold}/{wav}"]}, "--replace fold="),
        ({"args": ["--kernal", "3"]}, "--kernal"),
        ({"args": ["--pipeline", "nope"]}, "nope"),
        ({"args": ["--tokenizer", "data.csv"]}, "SentencePiece"),
        ({"args": ["--plot", "data.csv"]}, ".png"),
        ({"args": ["valid.csv"]}, "valid.csv"),
    ],
)
def test_what_cannot_be_checked_gives_status_2_and_the_cause(run, options, cause):
    options = dict(options)
    Path("hparams.yaml").write_text(options.pop("yaml", BRANCHFORMER))
    status, text = run(*options.pop("args", []), **options)
    assert status == 2 and cause in text and "Could not check" not in text


HEAD_ONLY = "enc: !new:torch.nn.ReLU\n"
NOT_MEASURABLE = {
    "has no encoder": FEATURES,
    "In enc": FEATURES + "enc: !new:torch.nn.Linear [3, 3]",
    "--noise_folder": FEATURES + "enc: !new:torch.nn.Linear [!ref <noise_folder>]",
    "not_installed": FEATURES + "enc: !new:not_installed.Encoder",
    "X.from_hparams) would download": FEATURES + "enc: !apply:speechbrain.inference.X.from_hparams",
    "wav2vec2 would download": "data_folder: x\nwav2vec2: !new:a.huggingface.Wav2Vec2\n"
    + HEAD_ONLY,
    "how to run front": FEATURES + HEAD_ONLY + "front: !new:my.Front\nmodules: [!ref <front>]",
    "how to run cnn": FEATURES
    + HEAD_ONLY
    + "cnn: !new:my.Sequential [!name:my.Conv ]\nmodules: [!ref <cnn>]",
}


@pytest.mark.parametrize("cause", NOT_MEASURABLE)
def test_without_the_whole_model_there_is_no_minimum_but_the_data_is_checked(run, cause):
    Path("hparams.yaml").write_text(NOT_MEASURABLE[cause])
    status, report = run("--json", rows=HEAD + row("tiny", 5) + "gone,1,gone.wav,yes\n")
    assert status == 1 and found(report) == [("model", None), ("missing_file", "gone")]
    assert (report["measured"], report["min_samples"], report["pipeline"]) == (False, None, [])
    text = run()[1]
    assert cause in text and "robust-sb run --dry-run train.py hparams.yaml" in text
    assert "1 sample" not in text


def test_a_model_key_after_the_features_is_the_encoder(run):
    Path("hparams.yaml").write_text(FEATURES + "model: !new:torch.nn.AvgPool2d [3]\n")
    assert run("--json")[1]["min_samples"] == 320


def test_a_named_pipeline_is_told_what_it_leaves_out(run):
    assert "--pipeline leaves out Transformer" in run("--pipeline", "compute_features,CNN")[1]


@pytest.fixture
def check_data(run):
    def check_data(rows, *args, **options):
        return run("--json", "--pipeline", "none", *args, rows=rows, **options)[1]

    return check_data


def test_decoding_finds_bad_samples_and_damage_that_headers_hide(check_data):
    noise = np.random.default_rng(0).uniform(-0.1, 0.1, 32000)
    for name, value in {"nan": np.nan, "huge": 1e29, "loud": 32767}.items():
        soundfile.write(f"{name}.wav", np.insert(noise, 9000, value), 16000, "FLOAT")
    for name in ("hole.flac", "hole.mp3"):
        soundfile.write(name, noise, 16000)
        data = Path(name).read_bytes()
        Path(name).write_bytes(data[: len(data) // 2] + bytes(700) + data[len(data) // 2 + 700 :])
    names = ["nan.wav", "huge.wav", "loud.wav", "hole.flac", "hole.mp3"]
    rows = "ID,wav,start,clean_wav\n" + "".join(f"{name},{name},,\n" for name in names)
    rows += "after,nan.wav,9001,\ntarget,loud.wav,,nan.wav\n"
    assert found(check_data(rows)) == []
    assert found(check_data(rows, "--decode")) == [
        ("bad_samples", "nan.wav"),
        ("bad_samples", "huge.wav"),
        ("unreadable", "hole.flac"),
        ("unreadable", "hole.mp3"),
        ("bad_samples", "target"),
    ]


def test_a_segment_in_seconds_can_be_too_short(run):
    rows = "ID,audio_path,begin_time,end_time\nshort,good.wav,0.5,0.7\nlong,good.wav,0.1,0.9\n"
    assert found(run("--json", rows=rows)[1]) == [("too_short", "short")]


AMI = {"a": {"wav": {"files": ["good.wav"] * 2, "duration": 0.5, "start": 0, "stop": 8000}}}
CLEAN_LAYOUTS = {
    "VoxCeleb": ("ID,duration,wav,start,stop\na,1.0,good.wav,0,8000\n", [], "whole file's"),
    "WSJ0Mix": ("ID,duration,mix_wav,s1_wav,noise_wav\n0,1.0,2.wav,2.wav,\n", [], "is 1.0"),
    "GigaSpeech clips": ("ID,audio_path,begin_time,end_time\na,good.wav,70.5,71.5\n", [], "cut"),
    "Switchboard": ("ID,start,stop,channel,wav\na,0,8000,B,stereo.wav\n", [], ""),
    "whole seconds": ("ID,duration,start,wav\na,1,1,2.wav\n", ["--segment-unit=seconds"], ""),
    "AMI": (json.dumps(AMI), [], ""),
    "AMI as declared": (json.dumps(AMI), ["--no-audio"], "No audio"),
    "SEP-28k": (
        ",Show,Start,Stop,ID\n0,good,64000,80000,0\n",
        ["--audio-path", "{data_root}/{Show}.wav"],
        "has no name",
    ),
}


@pytest.mark.parametrize("layout", CLEAN_LAYOUTS)
def test_a_sound_manifest_of_speechbrains_has_no_findings(check_data, layout):
    rows, args, note = CLEAN_LAYOUTS[layout]
    row("2", 32000), row("stereo", 16000, channels=2)
    report = check_data(rows, *args, manifest="data.json" if rows[0] == "{" else "data.csv")
    assert found(report) == [] and note in " ".join(report["notes"])


def test_a_missing_target_is_named_by_its_column(check_data):
    report = check_data("ID,noisy_wav,clean_wav\na,good.wav,gone.wav\n")
    assert found(report) == [("missing_file", "a")]
    assert report["findings"][0]["message"].startswith("clean_wav: ")


def test_an_absurd_field_gives_a_short_report(run):
    for fields in ({"wav": "x" * 10**5}, {"wav": [0] * 10**5}, {"x" * 10**6: 1}):
        _, text = run("--pipeline=none", rows=json.dumps({"a": fields}), manifest="data.json")
        assert "..." in text and len(text) < 3000


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_our_own_recipes_run_any_length(run, recipe):
    _, report = run("--json", "--num_encoder_layers=1", "--d_model=16", hparams=recipe)
    assert report["min_samples"] == 1 and report["pipeline"][-1] == "Transformer"
    assert sorted(os.listdir()) == ["data.csv", "good.wav", "hparams.yaml"]


@pytest.mark.slow
def test_a_fresh_process_with_an_ascii_terminal_reports_any_id():
    Path("hparams.yaml").write_text(BRANCHFORMER + "token_type: char\n")
    Path("data.csv").write_text(HEAD + "zoë,1,good.wav,\n", encoding="utf-8")
    command = [sys.executable, "-m", "robust_sb", "check", "hparams.yaml", "--manifest", "data.csv"]
    env = os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "9600 samples" in done.stdout and r"zo\xeb" in done.stdout


def test_the_help_says_that_yaml_is_code(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["check", "--help"])
    assert "HyperPyYAML file is code" in " ".join(capsys.readouterr().out.split())


def test_with_no_manifest_named_it_takes_the_yamls_own(capsys):
    splits = (
        "train_csv: !ref <data_folder>/data.csv\n"
        "test_csv: [!ref <data_folder>/short.csv, !ref <data_folder>/later.csv]\n"
        "train_log: data.csv\nnoise_annotation: noise.csv\n"
    )
    Path("short.csv").write_text(HEAD + row("short", 100))
    assert main(["check", "hparams.yaml"]) == 2
    assert "has no key such as train_csv" in capsys.readouterr().err
    Path("hparams.yaml").write_text(BRANCHFORMER + splits)
    assert main(["check", "hparams.yaml"]) == 2
    assert "Pass --data_folder" in capsys.readouterr().err
    assert main(["check", "hparams.yaml", "--data_folder=."]) == 1
    text = capsys.readouterr().out
    assert "Findings in 2 utterances: 1" in text and "There is no ./later.csv" in text
    assert text.index("  robust-sb run train.py hparams.yaml") < text.index("+ CNN: !new:robust_sb")


def test_a_module_beside_the_yaml_is_measured_and_no_audio_needs_no_folder(capsys):
    Path("recipe").mkdir()
    Path("recipe/own_front_end.py").write_text(
        "import torch\n\nclass Net(torch.nn.Module):\n"
        "    def forward(self, x):\n        return x.unfold(1, 400, 160)\n"
    )
    yaml = "data_folder: !PLACEHOLDER\nsample_rate: 16000\nencoder: !new:own_front_end.Net\n"
    Path("recipe/hparams.yaml").write_text(yaml)
    words = ["recipe/hparams.yaml", "--manifest", "data.csv", "--no-audio", "--json"]
    assert main(["check", *words]) == 0
    assert json.loads(capsys.readouterr().out)["min_samples"] == 400
