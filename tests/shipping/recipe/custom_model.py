import torch
from pooling import mean_of


class Embedder(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = torch.nn.Conv1d(inputs, outputs, 3, padding=1)

    def forward(self, x, lens):
        return mean_of(self.conv(x.mT).mT.relu(), lens)
