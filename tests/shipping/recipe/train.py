"""Recognisers and a classifier that know nothing of robust_sb. The YAML's `task` picks one."""

import json
import sys
from pathlib import Path

import speechbrain as sb
import torch
from hyperpyyaml import load_hyperpyyaml
from speechbrain.dataio.encoder import CTCTextEncoder
from speechbrain.decoders.ctc import CTCBeamSearcher
from speechbrain.utils.checkpoints import average_checkpoints


class Model(sb.Brain):
    def compute_forward(self, batch, stage):
        (wavs, lens), h, m = batch.to(self.device).sig, self.hparams, self.modules
        if h.task == "wav2vec2":
            x = m.wav2vec2(wavs, lens)
        else:
            x = m.normalize(h.compute_features(wavs), lens)
        if h.task == "classifier":
            return m.head(m.embedder(x, lens).view(len(x), -1)).log_softmax(-1), None
        x = m.encoder(x.detach())
        scores = m.head(x).log_softmax(-1)
        if stage == sb.Stage.TRAIN:
            return scores, None
        if h.task == "beam" and stage == sb.Stage.TEST:
            return scores, [found[0].text for found in searcher(scores, lens)]
        if h.task in ("attention", "transducer"):
            found = h.search(x, lens)[0] if h.task == "attention" else h.transduce(x)[0]
        else:
            found = sb.decoders.ctc_greedy_decode(scores, lens, blank_id=0)
        return scores, [h.separator.join(labels.decode_ndim(row)) for row in found]

    def compute_objectives(self, predictions, batch, stage):
        scores, texts = predictions
        if texts is not None:
            self.wer.append(batch.id, [t.split() for t in texts], [["a"]] * len(texts))
        elif stage != sb.Stage.TRAIN:
            self.errors.append(batch.id, scores.unsqueeze(1), batch.label.data)
            texts = labels.decode_ndim(scores.argmax(-1))
        self.results.update(zip(batch.id, texts or (), strict=False))
        if scores.dim() == 2:
            return torch.nn.functional.nll_loss(scores, batch.label.data[:, 0])
        return -scores.mean()

    def on_stage_start(self, stage, epoch=None):
        self.wer, self.errors = sb.utils.metric_stats.ErrorRateStats(), self.hparams.error_stats()
        self.results = {}

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == sb.Stage.VALID:
            self.checkpointer.save_and_keep_only(
                meta={"age": epoch}, num_to_keep=3, min_keys=["age"]
            )
        if stage == sb.Stage.TEST:
            Path(self.hparams.output_folder, "test.json").write_text(json.dumps(self.results))

    def on_evaluate_start(self, max_key=None, min_key=None):
        super().on_evaluate_start(max_key, min_key)
        best = self.checkpointer.find_checkpoints(min_key=min_key, max_num_checkpoints=2)
        self.hparams.model.load_state_dict(average_checkpoints(best, "model"))


def read(wav):
    return sb.dataio.dataio.read_audio(wav)


def dataset(split):
    data = sb.dataio.dataset.DynamicItemDataset.from_json(f"{hparams['data_folder']}/{split}.json")
    data.add_dynamic_item(read, "wav", "sig")
    data.add_dynamic_item(lambda name: labels.encode_label_torch(name), "name", "label")
    data.set_output_keys(["id", "sig", "label"])
    return data


if __name__ == "__main__":
    hparams_file, run_opts, overrides = sb.parse_arguments(sys.argv[1:])
    with open(hparams_file, encoding="utf-8") as file:
        hparams = load_hyperpyyaml(file, overrides)
    sb.create_experiment_directory(hparams["output_folder"], hparams_file, overrides)
    labels = CTCTextEncoder()
    labels.update_from_iterable(hparams["labels"], sequence_input=False)
    labels.expect_len(len(labels))
    brain = Model(hparams["modules"], hparams["Adam"], hparams, run_opts, hparams["checkpointer"])
    options = {"batch_size": 4}
    brain.fit(hparams["epoch_counter"], dataset("train"), dataset("valid"), False, options, options)
    searcher = CTCBeamSearcher(blank_index=0, vocab_list=hparams["labels"], beam_size=3)
    key = "age"
    brain.evaluate(dataset("test"), min_key=key, progressbar=False, test_loader_kwargs=options)
