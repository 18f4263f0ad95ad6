import io

from scoring import score


def test_empty_transcripts_and_hypotheses_count_as_insertions_and_deletions():
    results = {"a": ["", "go on"], "b": ["", ""], "c": ["no go", ""], "d": ["go on no", "go on no"]}
    report = io.StringIO()
    score(results).write_stats(report)
    assert report.getvalue().startswith("%WER 80.00 [ 4 / 5, 2 ins, 2 del, 0 sub ]")
    assert "b, %WER 0.00 [ 0 / 0," in report.getvalue()
