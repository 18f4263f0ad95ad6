"""From a finished run to a model's folder, and from that folder to transcripts."""
