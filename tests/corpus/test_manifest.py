import contextlib
import json
import pickle
import random

import pytest
from speechbrain.dataio.dataset import DynamicItemDataset

from robust_sb.corpus.entries import MAX_FIELD_LENGTH, MAX_NESTING
from robust_sb.corpus.manifest import ManifestError, load_dataset

ROOT = {"data_root": "/data"}
HEAD = "ID,duration,wav,wrd\n"
CLEAN = HEAD + 'a,0.5,$data_root/a.wav,"größe, 大小"\n007,1.234,$data_root/b.wav,\n'
SEMICOLONS = (
    "ID;duration;wav;wrd\na;0,5;$data_root/a.wav;größe, 大小\n007;1,234;$data_root/b.wav;\n"
)
JSON = json.dumps(
    {
        "a": {"duration": 0.5, "wav": "{data_root}/a.wav", "wrd": "größe, 大小"},
        "007": {"duration": 1.234, "wav": "{data_root}/b.wav", "wrd": ""},
    },
    ensure_ascii=False,
    indent=1,
)

FORMS = {
    "clean.csv": CLEAN,
    "bom.csv": "\ufeff" + CLEAN,
    "utf16.csv": CLEAN.encode("utf-16"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "case.csv": CLEAN.replace(HEAD, "Id, DURATION ,Wav,WRD\n"),
    "title.csv": 'Training set, by ID,"2024\n\n' + CLEAN,
    "sep.csv": "sep=;\n" + SEMICOLONS,
    "blank_rows.csv": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "empty_columns.csv": CLEAN.replace("\n", ",,\n"),
    "total.csv": CLEAN + "Total,1.734,,\n",
    "joined.csv": CLEAN.replace("\n007", f"\n{HEAD}007"),
    "clean.json": JSON,
    "bom.json": "\ufeff" + JSON.replace("\n", "\r\n"),
    "case.json": JSON.replace('wav":', 'WAV":'),
    "dollar.json": JSON.replace("{data_root}", "$data_root"),
    "json.txt": JSON,
}


def write(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_what_stock_reads_from_the_clean_file(name, tmp_path):
    expected = DynamicItemDataset.from_csv(write(tmp_path, "stock.csv", CLEAN), ROOT).data
    data = load_dataset(write(tmp_path, name, FORMS[name]), ROOT).data
    assert list(data.items()) == list(expected.items())


def test_segments_are_integers_or_nested(tmp_path):
    data = load_dataset(write(tmp_path, "a.csv", "ID,wav,start,stop\na,x,0,16000.0\nb,x,,\n")).data
    assert [(row["start"], row["stop"]) for row in data.values()] == [(0, 16000), (None, None)]
    path = write(tmp_path, "a.json", '{"a": {"wav": {"file": "{data_root}/x", "stop": 5}}}')
    assert load_dataset(path, ROOT).data == DynamicItemDataset.from_json(path, ROOT).data


@pytest.mark.parametrize("text", ["it costs $5", "{laugh} {0.__class__}", "=1+1", "NaN", "\x1b[2J"])
def test_a_transcript_stays_text(text, tmp_path):
    forms = {"a.csv": f"ID,wrd\na,{text}\n", "a.json": json.dumps({"a": {"wrd": text}})}
    for name, content in forms.items():
        assert load_dataset(write(tmp_path, name, content), ROOT).data["a"]["wrd"] == text


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_a_recipe_can_take_a_column_by_its_own_spelling(name, tmp_path):
    forms = {
        "a.csv": ",Show,EpId,Wav,ID\n0,Talk,7,x,a\n",
        "a.json": '{"a": {"Show": "Talk", "EpId": "7", "Wav": "x"}}',
    }
    dataset = load_dataset(write(tmp_path, name, forms[name]))
    dataset.add_dynamic_item(max, takes=["Show", "epid"], provides="last")
    dataset.set_output_keys(["last", "EpId", "show", "Wav"])
    copied = pickle.loads(pickle.dumps(dataset.filtered_sorted(sort_key="EpId")))
    assert dataset[0] == copied[0] == {"last": "Talk", "EpId": "7", "show": "Talk", "Wav": "x"}


def test_an_utterance_may_be_called_total_and_what_is_skipped_is_logged(tmp_path, caplog):
    head = "ID,duration,mix_wav\n"
    text = f"Mixtures\n{head}total,1,t.wav\n{head}sum,2,s.wav\nTotal,3,\n"
    assert load_dataset(write(tmp_path, "a.csv", text)).data_ids == ["total", "sum"]
    assert [message.partition("a.csv, ")[2] for message in caplog.messages] == [
        "line 1: skipped text above the header.",
        "line 4: skipped a repeated header.",
        "line 6: skipped a row of totals.",
    ]


def test_a_transcript_that_is_a_list_stays_one(tmp_path):
    path = write(tmp_path, "a.json", '{"a": {"words": ["zero", "{noise}/", "please"]}}')
    assert load_dataset(path).data["a"]["words"] == ["zero", "{noise}/", "please"]


ABSURD = "x " * 50_000
LONG = {
    "column.csv": f"ID,{ABSURD},{ABSURD}\na,1,2\n",
    "id.csv": f"ID,duration\n{ABSURD},soon\n",
    "key.json": f'{{"a": {{"{ABSURD * 100}": 1, "{ABSURD * 100}": 2}}}}',
}


@pytest.mark.parametrize("name", LONG)
def test_an_absurd_field_gets_a_short_message_with_its_remedy(name, tmp_path):
    with pytest.raises(ManifestError, match=f"{name}.*(Rename one|in seconds)") as error:
        load_dataset(write(tmp_path, name, LONG[name]))
    assert len(str(error.value)) < 1500


REFUSED = {
    "thousands.csv": (HEAD + 'a,"1,234",x,y\n', "line 2.*'1,234' is ambiguous"),
    "mixed.csv": (SEMICOLONS.replace("1,234", "1.234"), "line 3.*'1.234' is ambiguous"),
    "grouped.csv": ("ID;wav;start;stop\na;x;0;16.000\n", "line 2.*stop.*thousands"),
    "unit.csv": (
        "ID,duration,start,wav\na,0.5,3.0,x\n",
        "line 2.*seconds or samples.*segment_unit",
    ),
    "end.csv": ("ID,wav,start,end\na,x,1,3\n", "line 2.*seconds or samples"),
    "ms.csv": ("ID,duration,wav,start,end\na,2,x,500,2500\n", "line 2.*milliseconds"),
    "half.csv": ("ID,duration,wav,start,stop\na,1,x,0.5,16000.5\n", "line 2.*whole number"),
    "mix.csv": ("ID,mix_wav\na,$typo\n", r"line 2.*\$typo.*no replacement"),
    "pitch.json": ('{"a": {"pitch": "{typo}/a.npy"}}', "'a'.*{typo}.*no replacement"),
    "cuts.jsonl": ('{"id": "a", "start": 0, "supervisions": []}\n' * 2, "lhotse.*CSV"),
    "cut.jsonl": ('{"id": "a", "recording_id": "r", "start": 0}\n', "lhotse.*CSV"),
    "cuts.jsonl.gz": (b"\x1f\x8b\x08", "compressed"),
    "lines.json": ('{"wav": "a"}\n{"wav": "b"}\n', "line 2.*JSON lines"),
    "nemo.json": ('{"audio_filepath": "a"}\n{"text": "b"}\n', "line 2.*audio_filepath"),
    "train.tsv": ("client_id\tpath\tsentence\nf3\ta.mp3\tYes\n", "Common Voice.*prepare"),
    "wav.scp": ("a /data/a.wav\nb /data/b.wav\n", "Kaldi's wav.scp.*CSV"),
    "piped.scp": ("a sph2pipe -f wav a.sph |\n", "Kaldi's wav.scp"),
    "segments": ("a rec 0.5 1.25\n", "Kaldi's segments"),
    "number.csv": (HEAD + "a,long,x,y\n", "line 2.*'a'.*not a number"),
    "comma.csv": (HEAD + "a,1,x,yes, please\n", "line 2.*5 fields.*quotes"),
    "short.csv": ("title\n" + HEAD + "\na,1\n", "line 4.*2 fields"),
    "open_quote.csv": (HEAD + 'a,1,x,"yes\nb,1,x,no\n', "line 2.*quote"),
    "two_quotes.csv": (HEAD + 'a,1,x,"yes\nb,1,x,no"\n', "line 2.*another row"),
    "columns.csv": ("ID,wav,WAV\na,x,y\n", "line 1.*two columns"),
    "no_id.csv": ("name,wav\na,x\n", "line 1.*ID column"),
    "empty_id.csv": (HEAD + ",1,x,y\n", "line 2.*ID is empty"),
    "twice.csv": (HEAD + "a,1,x,y\na,1,x,y\n", "line 3.*duplicate ID 'a'"),
    "variable.csv": (HEAD + "a,1,$root/x,y\n", r"line 2.*\$root.*no replacement"),
    "latin.csv": ((HEAD + "a,1,x,größe\n").encode("cp1252"), "line 2.*UTF-8"),
    "empty.csv": ("\n", "is empty"),
    "header.csv": (HEAD, "no utterances"),
    "field.csv": (HEAD + "a,1,x," + "y" * (MAX_FIELD_LENGTH + 1), "line 2.*limit"),
    "twice.json": ('{"a": {}, "a": {}}', "duplicate ID 'a'"),
    "syntax.json": ('{"a":\n{"wav": }}', "line 2.*not valid JSON"),
    "list.json": ("[]", "maps each ID"),
    "field.json": (json.dumps({"a": {"x": "y" * (MAX_FIELD_LENGTH + 1)}}), "'a'.*limit"),
    "nested.json": ('{"a": {"x":' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}}", "nesting"),
    "bottomless.json": ("[" * 500_000, "nesting"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_file_the_place_and_the_cause(name, tmp_path):
    content, message = REFUSED[name]
    with pytest.raises(ManifestError, match=f"{name}.*{message}"):
        load_dataset(write(tmp_path, name, content), ROOT)


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a"])
def test_any_bytes_give_a_dataset_or_our_own_error(name, tmp_path):
    rng = random.Random(name)
    seeds = [form.encode() if isinstance(form, str) else form for form in FORMS.values()]
    seeds += [b"", b"ID,start,stop\na,1,2\n", b'{"a":{"stop":1,"wav":{"file":["{x}",null]}}}']
    seeds += [b"ID;duration;start;end;channel\na;1;0,5;1,5;1\n", b"ID,begin_time\na,1.5\n"]
    seeds += [b'{"audio_filepath":"a","offset":1,"duration":2}\n' * 2]
    pieces = [bytes([byte]) for byte in b'\0\xff\xfe\r\n\t ",;|.:$[]{}-9e\\']
    pieces += [b"id", b"null", b"1e999", b"9" * 5000, b"\\ud800", "٣".encode(), b""]
    loaded = 0
    for _ in range(1500):
        data = bytearray(rng.choice(seeds) if rng.random() < 0.9 else rng.randbytes(40))
        for _ in range(rng.randint(1, 4)):
            at = rng.randint(0, len(data))
            data[at : at + rng.choice([0, 1, 8])] = rng.choice(pieces)
        with contextlib.suppress(ManifestError):
            loaded += len(load_dataset(write(tmp_path, name, bytes(data)), ROOT)) > 0
    assert 0 < loaded < 1500
