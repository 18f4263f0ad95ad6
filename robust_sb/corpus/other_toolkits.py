"""Recognise other toolkits' manifests by their first line, so that a refusal can name them."""

import re

_FORMATS = {
    r'\{"id":.*"(supervisions|recording_id|sampling_rate)":': (
        "a lhotse manifest. Write each supervision as a CSV row with ID, wav, text, and start and "
        "duration in seconds"
    ),
    r"client_id\tpath\t": (
        "a Common Voice TSV file, which has no IDs or durations. Convert it with "
        "common_voice_prepare.py from SpeechBrain's CommonVoice recipe"
    ),
    r"[^\s,;]+\s([^,;]*\.(wav|flac|sph|mp3|ark:\d+)|.*\|)\s*$": (
        "Kaldi's wav.scp. Join it with text and segments into a CSV file such as "
        "ID,duration,wav,wrd, with plain files in place of piped commands"
    ),
    r"[^\s,;]+\s+[^\s,;]+\s+[\d.]+\s+-?[\d.]+\s*$": (
        "Kaldi's segments. Join it with wav.scp and text into a CSV file such as "
        "ID,wav,begin_time,end_time,wrd"
    ),
}
_NEMO = re.compile(r'\s*\{[^{\n]*"audio_filepath"\s*:\s*"')
_HEAD = 20_000


def is_nemo(text: str) -> bool:
    """Whether ``text`` starts with an object that itself has NeMo's ``audio_filepath``."""
    return bool(_NEMO.match(text[:_HEAD]))


def name_format(text: str) -> str | None:
    """What a file that we could not read seems to be, and how to convert it."""
    line = text[:_HEAD].lstrip().partition("\n")[0]
    return next((name for pattern, name in _FORMATS.items() if re.match(pattern, line)), None)
