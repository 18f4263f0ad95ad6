"""Synthesise the demo corpus with espeak-ng: ``python make_demo_corpus.py [folder]``.

Each voice gets one FLAC file, which the manifests cut into utterances. No voice is in two splits.
"""

import csv
import io
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
from scipy.signal import resample_poly

SAMPLE_RATE = 8000
VOICES = {
    "train": """adam Alex Alicia Andrea Andy antonio aunty belinda benjamin boris caleb david Denis
        Diogo ed edward Gene gustave Henrique Hugo iven Jacky john Lee linda marcelo Marco Mario max
        michel miguel Nguyen pablo paul quincy rob steph anika f1 f2 f4 f5 grandpa grandma klatt
        klatt2 klatt4 m1 m2 m3 m5 m6 m8 norbert sandro shelby""",
    "valid": "Annie Michael pedro m7 victor zac",
    "test": "f3 m4 klatt3 Mike robert travis Storm kaukovalta",
}
ACCENTS = ["en-us", "en-gb", "en-gb-x-rp", "en-us-nyc"]
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
DIRECTIONS = ["left", "right", "up", "down"]
WORDS = [*DIGITS, *DIRECTIONS, "yes", "no", "go", "stop"]
WORDS_PER_VOICE = 9
PHRASES_PER_VOICE = 6


def draw_phrase(rng: random.Random) -> str:
    """A command for a robot, or a short number."""
    first, second, third = rng.choices(DIGITS, k=3)
    direction = rng.choice(DIRECTIONS)
    return rng.choice(
        [
            f"go {direction} {first}",
            f"{rng.choice(['yes', 'no'])} go {direction}",
            f"{first} {direction} {second} stop",
            f"{first} {second} {third}",
        ]
    )


def speak(text: str, voice: str, rng: random.Random) -> np.ndarray:
    """Say ``text`` at a random speed and pitch, with 20 ms left on either side of the speech."""
    style = ["-s", str(rng.randint(140, 180)), "-p", str(rng.randint(30, 70))]
    command = ["espeak-ng", "--stdout", "-v", f"{rng.choice(ACCENTS)}+{voice}", *style, text]
    wav = subprocess.run(command, check=True, capture_output=True).stdout
    audio, rate = soundfile.read(io.BytesIO(wav))
    audio = resample_poly(audio, SAMPLE_RATE, rate)
    audio *= rng.uniform(0.4, 0.7) / np.abs(audio).max()
    loud = np.flatnonzero(np.abs(audio) > 0.015)
    return np.pad(audio[loud[0] : loud[-1] + 1], SAMPLE_RATE // 50)


def record_voice(voice: str, folder: Path) -> list[list[object]]:
    """Write one voice's audio file and return its manifest rows."""
    rng = random.Random(voice)
    texts = rng.sample(WORDS, WORDS_PER_VOICE)
    texts += [draw_phrase(rng) for _ in range(PHRASES_PER_VOICE)]
    clips = [speak(text, voice, rng) for text in texts]
    file = f"audio/{voice.lower()}.flac"
    # Eight bits a sample keep the corpus under 3 MB.
    soundfile.write(folder / file, np.concatenate(clips), SAMPLE_RATE, subtype="PCM_S8")
    rows: list[list[object]] = []
    start = 0
    for index, (text, clip) in enumerate(zip(texts, clips, strict=True)):
        name, stop = f"{voice.lower()}_{index:02}", start + len(clip)
        rows.append([name, len(clip) / SAMPLE_RATE, f"$data_root/{file}", start, stop, voice, text])
        start = stop
    return rows


def main(folder: Path) -> None:
    """Write the audio, the three manifests and one wav file to try a trained model on."""
    if shutil.which("espeak-ng") is None:
        sys.exit("espeak-ng is not on the PATH. On Debian: apt-get install espeak-ng")
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    for split, voices in VOICES.items():
        with open(folder / f"{split}.csv", "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["ID", "duration", "wav", "start", "stop", "spk_id", "wrd"])
            for voice in voices.split():
                writer.writerows(record_voice(voice, folder))
    example = speak("go left seven", VOICES["test"].split()[0], random.Random(0))
    soundfile.write(folder / "example.wav", example, SAMPLE_RATE)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "demo_corpus")
