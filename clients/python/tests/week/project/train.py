"""Fits a small network to the prepared points. It saves a checkpoint at its end, and when it is told to stop."""

import json
import os
import signal
import sys
import time

import torch

if os.environ["HIDDEN"] == os.environ.get("BROKEN_HIDDEN"):
    sys.exit(f"a bug in the program breaks networks of {os.environ['HIDDEN']} units")

torch.manual_seed(0)
torch.set_num_threads(1)
x, y = torch.load(os.environ["YARD_INPUT_DATA"] + "/points.pt")
hidden = int(os.environ["HIDDEN"])
model = torch.nn.Sequential(torch.nn.Linear(1, hidden), torch.nn.Tanh(), torch.nn.Linear(hidden, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=float(os.environ["LR"]))
step = 0
if latest := os.environ.get("YARD_LATEST_CHECKPOINT"):
    step, weights = torch.load(latest)
    model.load_state_dict(weights)

stop_signals = []
signal.signal(signal.SIGTERM, lambda number, frame: stop_signals.append(number))
while step < int(os.environ.get("STEPS", "400")) and not stop_signals:
    step += 1
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x[:768]), y[:768]).backward()
    optimizer.step()
    if step % 10 == 0:
        loss = torch.nn.functional.mse_loss(model(x[768:]), y[768:]).item()
        print("YARD_REPORT", json.dumps({"step": step, "metrics": {"val_loss": loss}}))
    # The pause stands in for the work of a larger model.
    time.sleep(0.02)

path = f"{os.environ['YARD_CHECKPOINT_DIR']}/step-{step}.pt"
torch.save((step, model.state_dict()), path)
print("YARD_REPORT", json.dumps({"step": step, "checkpoint": path}))
