import torch


def mean_of(x, shares):
    is_own = torch.arange(x.size(1), device=x.device) < (shares * x.size(1)).round().unsqueeze(1)
    return (x * is_own.unsqueeze(2)).sum(1, keepdim=True) / is_own.sum(1).view(-1, 1, 1)
