"""The class of the Brain that is pickled among the fixtures. Its name must not change."""

import speechbrain as sb


class Pooling(sb.Brain):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch.sig.data)

    def compute_objectives(self, predictions, batch, stage):
        return predictions[:, 0].square().mean()
