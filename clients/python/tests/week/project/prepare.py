"""Writes a data set of noisy points on a curve to the job's folder."""

import os

import torch

torch.manual_seed(0)
x = torch.rand(1024, 1) * 6 - 3
torch.save((x, torch.sin(x) + 0.05 * torch.randn_like(x)), os.environ["YARD_JOB_DIR"] + "/points.pt")
